//! How tables show the id of a container.

/// The first 12 characters, as `docker ps` shows them.
pub fn short(id: &str) -> String {
    id.chars().take(12).collect()
}
