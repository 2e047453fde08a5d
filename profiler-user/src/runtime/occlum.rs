use super::{Hints, Host, Runtime};

pub struct Occlum;

impl Runtime for Occlum {
    fn inspect(&self, _host: &Host) -> Option<Hints> {
        None
    }
}
