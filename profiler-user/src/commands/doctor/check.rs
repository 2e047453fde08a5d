//! One line of the result. The ids and statuses are part of the JSON.

use serde::Serialize;

/// The variants go from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    /// Recording works, with a limit or a risk.
    Warning,
    NotChecked,
    Failed,
}

impl Status {
    pub fn worst(all: impl Iterator<Item = Self>) -> Self {
        all.max().unwrap_or(Self::NotChecked)
    }

    /// Status 2 is taken by a wrong option.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Ok | Self::Warning => 0,
            Self::Failed => 1,
            Self::NotChecked => 3,
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub id: String,
    pub status: Status,
    pub finding: String,
    /// Every check that is not ok has one.
    pub fix: Option<String>,
}

/// A check that has yet to be given its id.
pub struct Verdict(Status, String, Option<String>);

impl Verdict {
    pub fn ok(finding: impl Into<String>) -> Self {
        Self(Status::Ok, finding.into(), None)
    }

    pub fn warning(finding: impl Into<String>, fix: impl Into<String>) -> Self {
        Self(Status::Warning, finding.into(), Some(fix.into()))
    }

    pub fn not_checked(finding: impl Into<String>, fix: impl Into<String>) -> Self {
        Self(Status::NotChecked, finding.into(), Some(fix.into()))
    }

    pub fn failed(finding: impl Into<String>, fix: impl Into<String>) -> Self {
        Self(Status::Failed, finding.into(), Some(fix.into()))
    }

    pub fn of(self, id: impl Into<String>) -> Check {
        Check { id: id.into(), status: self.0, finding: self.1, fix: self.2 }
    }
}
