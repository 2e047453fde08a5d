//! Figures and changes, for a person.

use sgxprof_core::text::{grouped, memory_size, time};

use super::basis::{Basis, BasisKind};
use super::noise::{Change, Verdict};
use crate::model::Unit;

/// It stands for what was not measured.
pub const ABSENT: &str = "-";

impl Basis {
    /// A small figure is never rounded to 0.
    pub fn figure(&self, value: Option<f64>, unit: Unit) -> String {
        match (value, self.kind, unit) {
            (None, ..) => ABSENT.into(),
            (Some(0.0), ..) => "0".into(),
            (Some(..0.0005), BasisKind::Share, _) => "<0.1%".into(),
            (Some(share), BasisKind::Share, _) => format!("{:.1}%", share * 100.0),
            (Some(nanos), _, Unit::Nanoseconds) => time(nanos.ceil() as u64),
            (Some(bytes @ 1024.0..), _, Unit::Bytes) => memory_size(bytes as u64),
            (Some(bytes), _, Unit::Bytes) => format!("{} B", bytes.ceil()),
            (Some(count), BasisKind::PerRun, _) => grouped(count.round() as u64),
            (Some(..0.0005), ..) => "<0.001".into(),
            (Some(count @ ..0.9995), ..) => format!("{count:.3}"),
            (Some(count @ ..99.95), ..) => format!("{count:.1}"),
            (Some(count), ..) => grouped(count.round() as u64),
        }
    }

    /// Returns the old figure, the new one and the change.
    pub fn cells(&self, change: Change, unit: Unit) -> [String; 3] {
        [self.figure(change.old, unit), self.figure(change.new, unit), change.words()]
    }
}

impl Change {
    /// Returns a text such as `+25%`, `x12` or `gone`, after `~` if it is within noise.
    pub fn words(&self) -> String {
        let (Some(old), Some(new), Some(verdict)) = (self.old, self.new, self.verdict) else {
            return String::new();
        };
        let text = match new / old {
            _ if old == new => return if old == 0.0 { String::new() } else { "~0%".into() },
            _ if old == 0.0 => "new".into(),
            0.0 => "gone".into(),
            ratio @ 10.0.. => format!("x{}", grouped(ratio.round() as u64)),
            ..0.005 => "-99%".into(),
            0.995..1.005 => "0%".into(),
            ratio => format!("{:+.0}%", (ratio - 1.0) * 100.0),
        };
        if verdict == Verdict::Noise { format!("~{text}") } else { text }
    }
}
