use super::{Hints, Host, Runtime};

pub struct IntelSdk;

impl Runtime for IntelSdk {
    fn inspect(&self, _host: &Host) -> Option<Hints> {
        None
    }
}
