use super::{Hints, Host, Runtime};

pub struct OpenEnclave;

impl Runtime for OpenEnclave {
    fn inspect(&self, _host: &Host) -> Option<Hints> {
        None
    }
}
