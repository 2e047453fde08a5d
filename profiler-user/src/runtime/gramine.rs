use super::{Hints, Host, Runtime};

pub struct Gramine;

impl Runtime for Gramine {
    fn inspect(&self, _host: &Host) -> Option<Hints> {
        None
    }
}
