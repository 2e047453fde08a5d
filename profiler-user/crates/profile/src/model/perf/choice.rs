//! Which of perf's events takes the place of `cpu`.

use sgxprof_core::event::{self, Event};

use crate::model::{EventProfile, Profile};

impl EventProfile {
    /// The name of an event that is in the place of `cpu`, or could be.
    pub fn sampled_name(&self) -> &str {
        self.name.as_deref().unwrap_or(event::name(Event::Cpu))
    }
}

/// `cycles` for `cycles:ppp`, `cycles/period=9/` and `cpu_core/cycles/u`. A tracepoint keeps both its
/// parts, and an event that is given by its number has no other name.
fn without_modifiers(name: &str) -> &str {
    let are_modifiers = |text: &str| text.chars().all(|letter| "ukhIGHpPSDWebR".contains(letter));
    let mut parts = name.split(['/', ',']);
    let (outer, inner) = (parts.next().unwrap_or(name), parts.next());
    let plain = match inner {
        Some(term) if term.starts_with("event=") || term.starts_with("config=") => return name,
        Some(term) if !term.is_empty() && !term.contains('=') => term,
        _ => outer,
    };
    plain.rsplit_once(':').filter(|(_, rest)| are_modifiers(rest)).map_or(plain, |(plain, _)| plain)
}

impl Profile {
    /// The event in the place of `cpu`, and then the others that could be there.
    pub fn sampled_events(&self) -> impl Iterator<Item = &EventProfile> + Clone {
        self.events.get(&Event::Cpu).into_iter().chain(&self.other_events)
    }

    /// Puts the event of this name in the place of `cpu`, and returns whether there is one. The
    /// name may lack its modifiers, if only one event then has it.
    pub fn choose_event(&mut self, name: &str) -> bool {
        let names = Vec::from_iter(self.sampled_events().map(EventProfile::sampled_name));
        let plain = without_modifiers(name);
        let plain = if matches!(plain, "cpu-clock" | "task-clock") { "cpu" } else { plain };
        let similar = (0..names.len()).filter(|index| without_modifiers(names[*index]) == plain);
        let exact = names.iter().position(|own| *own == name);
        let Some(index) = exact.or_else(|| itertools::Itertools::exactly_one(similar).ok()) else {
            return false;
        };
        if let (Some(other), Some(shown)) = (index.checked_sub(1), self.events.get_mut(&Event::Cpu))
        {
            std::mem::swap(shown, &mut self.other_events[other]);
        }
        true
    }

    /// Chooses in both the first event that both have, if there is one.
    pub fn choose_shared_event(&mut self, other: &mut Self) -> bool {
        let names = Vec::from_iter(self.sampled_events().map(|it| it.sampled_name().to_owned()));
        names.iter().any(|name| other.choose_event(name) && self.choose_event(name))
    }

    /// Gives the place of `cpu` to another event, unless it has samples itself.
    pub(in crate::model) fn choose_first_event(&mut self) {
        let has_samples = |event: &EventProfile| event.total.samples > 0;
        let first = self.other_events.iter().position(has_samples);
        match (self.events.get_mut(&Event::Cpu), first) {
            (Some(cpu), Some(index)) if !has_samples(cpu) => {
                std::mem::swap(cpu, &mut self.other_events[index]);
            }
            (None, _) if !self.other_events.is_empty() => {
                self.events.insert(Event::Cpu, self.other_events.remove(first.unwrap_or(0)));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_known_without_its_modifiers() {
        for name in [
            "cycles",
            "cycles:ppH",
            "cycles/period=9/u",
            "cpu/cycles,freq=9/",
            "cpu_core/cycles:Pu/",
        ] {
            assert_eq!(without_modifiers(name), "cycles", "{name}");
        }
        for name in ["sched:sched_switch", "cpu/event=0x3c/"] {
            assert_eq!(without_modifiers(name), name);
        }
    }
}
