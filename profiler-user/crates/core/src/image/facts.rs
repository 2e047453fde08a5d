//! What the JSON outputs say of a loaded image.

use serde::Serialize;

use super::MappedImage;
use crate::addr::Addr;

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct ImageFacts {
    /// It is absent if no file matches.
    pub path: Option<String>,
    /// The address of the image's first byte.
    pub address: Addr,
    pub build_id: Option<String>,
    #[serde(skip)]
    pub lacks_file: bool,
}

impl ImageFacts {
    pub fn of(placed: &MappedImage) -> Self {
        let image = &placed.image;
        Self {
            path: image.content.source().map(|_| image.name.to_string_lossy().into_owned()),
            address: placed.start(),
            build_id: image.build_id.as_ref().map(ToString::to_string),
            lacks_file: image.lacks_file(),
        }
    }
}
