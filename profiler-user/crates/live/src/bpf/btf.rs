//! Finds the offsets of struct members in the kernel's BTF (Documentation/bpf/btf.rst in Linux).
//!
//! Every recording needs a few of them before its first sample. So this only notes where each type
//! begins. A library that parses all types takes 40 MB, and longer than the rest of the start-up.

const MAGIC: u32 = 0xeb9f;

/// How deeply unnamed members and typedefs may nest.
const MAX_DEPTH: u32 = 16;

const STRUCT: u32 = 4;
const UNION: u32 = 5;
/// These kinds are a typedef, `volatile`, `const` and `restrict`.
const ALIASES: std::ops::RangeInclusive<u32> = 8..=11;

type Word = [u8; 4];

pub struct BtfIndex<'a> {
    /// A type's id is its index here plus one.
    types: Vec<BtfType<'a>>,
    strings: &'a [u8],
}

/// The words of a type are a name, flags, a size or another type's id, and what its kind adds.
#[derive(Clone, Copy)]
struct BtfType<'a>(&'a [Word]);

fn word(words: &[Word], index: usize) -> Option<u32> {
    words.get(index).copied().map(u32::from_le_bytes)
}

fn kind(flags: u32) -> u32 {
    flags >> 24 & 0x7f
}

/// The number of words of the type that `words` begin with, unless its kind is unknown.
fn length(words: &[Word]) -> Option<usize> {
    let flags = word(words, 1)?;
    let items = (flags & 0xff_ffff) as usize;
    let more = match kind(flags) {
        2 | 7..=12 | 16 | 18 => 0,
        1 | 14 | 17 => 1,
        3 => 3,
        6 | 13 => 2 * items,
        STRUCT | UNION | 15 | 19 => 3 * items,
        _ => return None,
    };
    Some(3 + more)
}

impl<'a> BtfIndex<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header = bytes.as_chunks().0;
        word(header, 0).filter(|first| first & 0xffff == MAGIC)?;
        let section = |field| {
            let sections = bytes.get(word(header, 1)? as usize..)?;
            sections.get(word(header, field)? as usize..)?.get(..word(header, field + 1)? as usize)
        };
        let mut rest = section(2)?.as_chunks().0;
        let types = std::iter::from_fn(|| rest.split_off(..length(rest)?).map(BtfType));
        Some(Self { types: types.collect(), strings: section(4)? })
    }

    /// The offset in bytes of a member of `struct name`. The path may have dots, as in `ns.inum`.
    pub fn offset(&self, name: &str, path: &str) -> Option<u32> {
        let is_wanted = |candidate: &&BtfType| {
            word(candidate.0, 1).map(kind) == Some(STRUCT)
                && self.is_named(word(candidate.0, 0), name)
        };
        let step = |(bits, of): (u32, BtfType<'a>), member| {
            let (offset, inner) = self.member(of, member, MAX_DEPTH)?;
            Some((bits.checked_add(offset)?, inner))
        };
        let (bits, _) = path.split('.').try_fold((0, *self.types.iter().find(is_wanted)?), step)?;
        bits.is_multiple_of(8).then_some(bits / 8)
    }

    fn is_named(&self, string: Option<u32>, name: &str) -> bool {
        let text = string.and_then(|at| self.strings.get(at as usize..));
        text.and_then(|text| text.strip_prefix(name.as_bytes()))
            .is_some_and(|rest| rest.starts_with(&[0]))
    }

    fn by_id(&self, id: u32) -> Option<BtfType<'a>> {
        self.types.get((id as usize).checked_sub(1)?).copied()
    }

    /// Returns a member's offset in bits, and its type. It may lie in a member that has no name.
    fn member(&self, of: BtfType<'a>, name: &str, depth: u32) -> Option<(u32, BtfType<'a>)> {
        let (flags, depth) = (word(of.0, 1)?, depth.checked_sub(1)?);
        if ALIASES.contains(&kind(flags)) {
            return self.member(self.by_id(word(of.0, 2)?)?, name, depth);
        }
        // With this flag, the top byte of each offset is the width of a bit field.
        let mask = if flags >> 31 == 1 { 0xff_ffff } else { u32::MAX };
        let members = of.0.get(3..).filter(|_| matches!(kind(flags), STRUCT | UNION))?;
        members.chunks(3).find_map(|member| {
            let (inner, bits) = (self.by_id(word(member, 1)?)?, word(member, 2)? & mask);
            if word(member, 0)? != 0 {
                return self.is_named(word(member, 0), name).then_some((bits, inner));
            }
            let (more, found) = self.member(inner, name, depth)?;
            Some((bits.checked_add(more)?, found))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `struct task { int pid; union { int a; entity_t se; }; int flag: 1; }`, where `entity_t` is
    /// `struct { int a; int time; }`.
    fn example() -> Vec<u8> {
        let strings = b"\0task\0pid\0a\0se\0time\0flag\0";
        let [task, pid, a, se, time, flag] = [1, 6, 10, 12, 15, 20];
        let types: [&[u32]; 6] = [
            &[0, 1 << 24, 4, 32],
            &[0, 6 << 24 | 1, 4, a, 7],
            &[0, STRUCT << 24 | 2, 8, a, 1, 0, time, 1, 32],
            &[0, 8 << 24, 3],
            &[0, UNION << 24 | 2, 8, a, 1, 0, se, 4, 0],
            &[task, 1 << 31 | STRUCT << 24 | 3, 20, pid, 1, 0, 0, 5, 64, flag, 1, 1 << 24 | 129],
        ];
        let len = 4 * types.concat().len() as u32;
        let header = [MAGIC | 1 << 16, 24, 0, len, len, strings.len() as u32];
        let words = header.into_iter().chain(types.concat()).flat_map(u32::to_le_bytes);
        words.chain(*strings).collect()
    }

    #[test]
    fn members_are_found_through_unnamed_ones_and_typedefs() {
        let bytes = example();
        let btf = BtfIndex::parse(&bytes).unwrap();
        let offsets =
            ["pid", "a", "se.time", "pi", "pid.a", "flag"].map(|path| btf.offset("task", path));
        assert_eq!(offsets, [Some(0), Some(8), Some(12), None, None, None]);
        assert_eq!(btf.offset("tas", "pid"), None);
    }

    #[test]
    fn damaged_types_never_panic_or_loop() {
        let (whole, mut random) = (example(), fastrand::Rng::with_seed(1));
        assert!((0..whole.len()).all(|len| BtfIndex::parse(&whole[..len]).is_none()));
        let mut found = 0;
        for _ in 0..20_000 {
            let mut bytes = whole.clone();
            for _ in 0..3 {
                bytes[random.usize(..whole.len())] = random.u8(..) % 9;
            }
            found += BtfIndex::parse(&bytes)
                .and_then(|btf| btf.offset("task", "se.time"))
                .iter()
                .count();
        }
        assert!((1..20_000).contains(&found));
    }
}
