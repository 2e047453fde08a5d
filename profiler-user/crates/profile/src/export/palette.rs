//! The colours of frames, for the pages and the SVG files alike.

use derive_more::Display;
use sgxprof_core::place::Place;

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
#[display("#{_0:06x}")]
pub struct Colour(pub u32);

impl Colour {
    pub const WHITE: Self = Self(0xffffff);

    /// Mixes in `other`: none of it if `part` is 0, and only it if `part` is 1.
    pub fn towards(self, other: Self, part: f64) -> Self {
        let [own, other] = [self, other].map(|colour| colour.0.to_be_bytes().map(f64::from));
        let mix = |at: usize| (own[at] * (1.0 - part) + other[at] * part).round() as u8;
        Self(u32::from_be_bytes(std::array::from_fn(mix)))
    }
}

/// What a colour stands for, and its two shades. An SVG file has the light one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Paint {
    pub name: &'static str,
    pub light: Colour,
    pub dark: Colour,
}

const fn paint(name: &'static str, light: u32, dark: u32) -> Paint {
    Paint { name, light: Colour(light), dark: Colour(dark) }
}

pub const APPLICATION: Paint = paint("application", 0xc3e36b, 0x5d7a14);
const ENCLAVE: Paint = paint("enclave", 0x5cc9a7, 0x17775f);
const HOST: Paint = paint("host", 0xf6bd60, 0x94601a);
const KERNEL: Paint = paint("kernel", 0x9fb0f5, 0x4f5db8);
pub const PAGING: Paint = paint("paging", 0xe48fc4, 0xa04580);
const GUEST_USER: Paint = paint("guest user", 0xd2a78c, 0x7d5440);
const GUEST_KERNEL: Paint = paint("guest kernel", 0x7fd3ea, 0x1b6f8a);
const PROFILER: Paint = paint("profiler", 0xb4bcc9, 0x566174);
/// Markers, and what has not changed.
pub const NEUTRAL: Paint = paint("neutral", 0xcfd5df, 0x434c5c);

pub const GREW: Paint = paint("grew", 0xf79484, 0x8a3f38);
pub const NEW: Paint = paint("new", 0xee5f55, 0xb03026);
pub const SHRANK: Paint = paint("shrank", 0x86c0f7, 0x2b5680);
pub const GONE: Paint = paint("gone", 0x3f9bf0, 0x1462b8);

/// They are in the order of a legend.
pub const PLACES: [Paint; 8] =
    [APPLICATION, ENCLAVE, HOST, KERNEL, PAGING, GUEST_USER, GUEST_KERNEL, PROFILER];
const OTHERS: [Paint; 5] = [NEUTRAL, GREW, NEW, SHRANK, GONE];

pub fn of_place(place: Place) -> Paint {
    match place {
        Place::Enclave => ENCLAVE,
        Place::Host => HOST,
        Place::Kernel => KERNEL,
        Place::Profiler => PROFILER,
        Place::GuestKernel => GUEST_KERNEL,
        Place::GuestUser => GUEST_USER,
    }
}

/// For each paint, a page gets a variable and a class for samples of it. A space becomes a hyphen.
pub fn style_sheet() -> String {
    let rules = |paint: &Paint| {
        let (name, Paint { light, dark, .. }) = (paint.name.replace(' ', "-"), paint);
        format!(
            ":root {{ --{name}: {light}; @media (prefers-color-scheme: dark) {{ --{name}: {dark}; }} }}\n\
             i.{name} {{ background: var(--{name}); }}\n"
        )
    };
    PLACES.iter().chain(&OTHERS).map(rules).collect()
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn a_page_finds_each_place_by_its_name_and_no_two_paints_are_alike() {
        use Place::*;
        for place in [Enclave, Host, Kernel, Profiler, GuestKernel, GuestUser] {
            assert_eq!(of_place(place).name, place.name());
            assert!(PLACES.contains(&of_place(place)));
        }
        let all = PLACES.iter().chain(&OTHERS);
        assert!(all.flat_map(|paint| [paint.light.0, paint.dark.0]).all_unique());
        assert!(style_sheet().contains("i.guest-kernel { background: var(--guest-kernel); }"));
    }
}
