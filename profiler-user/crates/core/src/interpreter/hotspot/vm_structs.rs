//! The two tables in which libjvm describes its own structures to debuggers.
//!
//! Some entries are filled in when the library starts, so the tables are read from memory. The
//! names that they point to are constant, and come from the file.

use std::collections::HashMap;

use super::fields::{self, Offset};
use crate::addr::Addr;
use crate::image::MappedImage;
use crate::memory::{Memory, ReadError};

/// The JDKs that we know have fewer than 1,000 entries in each table.
const MAX_ENTRIES: u64 = 4096;

/// None of the structures that we read is larger.
const MAX_OFFSET: u64 = 1 << 16;

#[derive(Debug, Default)]
pub struct VmStructs {
    /// The offsets of fields by names such as `Method::_constMethod`, the addresses of static ones,
    /// and the sizes of types by their names.
    values: HashMap<String, u64>,
}

/// An image's file at the image's addresses, and the process for what the file lacks.
struct Constants<'a>(&'a MappedImage, &'a dyn Memory);

impl Memory for Constants<'_> {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let from_file = self.0.image.read(self.0.bias().remove(at), into);
        from_file.map_or_else(|| self.1.read(at, into), Ok)
    }
}

/// The address of one static field, for a sixth of the words that the whole table takes. `export`
/// is the address of the pointer to the table of fields.
pub fn find_static(
    field: &str,
    export: Addr,
    image: &MappedImage,
    memory: &dyn Memory,
) -> Option<Addr> {
    let table = fields::pointer(export, memory)?;
    for entry in (0..MAX_ENTRIES).map(|index| table.plus(index * 48)) {
        if fields::name(fields::pointer(entry.plus(8), memory)?, &Constants(image, memory))?
            == field
        {
            return fields::pointer(entry.plus(40), memory);
        }
    }
    None
}

impl VmStructs {
    /// `exports` are the addresses of the pointers to the table of fields and to that of types.
    pub fn read(exports: [Addr; 2], image: &MappedImage, memory: &dyn Memory) -> Option<Self> {
        let [of_fields, of_types] = exports.map(|export| fields::pointer(export, memory));
        let name = |at: u64| fields::name(Addr(at), &Constants(image, memory));
        let mut values = HashMap::new();
        for [owner, field, _, is_static, offset, address] in entries(of_fields?, memory)? {
            let value = if is_static as u32 == 0 { offset } else { address };
            values.insert(format!("{}::{}", name(owner)?, name(field)?), value);
        }
        for [type_name, _, _, _, size] in entries(of_types?, memory)? {
            values.insert(name(type_name)?, size);
        }
        Some(Self { values })
    }

    /// The offset of a field or the size of a type, by the first of its `names` that is listed.
    pub fn offset(&self, names: &[&str]) -> Option<Offset> {
        let value = names.iter().find_map(|name| self.values.get(*name))?;
        (*value < MAX_OFFSET).then_some(Offset(*value as u32))
    }

    /// The address of a static field.
    pub fn address(&self, name: &str) -> Option<Addr> {
        self.values.get(name).copied().map(Addr)
    }
}

/// A table ends with an entry that has no name.
fn entries<const WORDS: usize>(table: Addr, memory: &dyn Memory) -> Option<Vec<[u64; WORDS]>> {
    let mut entries = Vec::new();
    for index in 0..MAX_ENTRIES {
        let entry: [u64; WORDS] = fields::read(table.plus(index * 8 * WORDS as u64), memory)?;
        if entry[0] == 0 {
            return Some(entries);
        }
        entries.push(entry);
    }
    None
}

#[cfg(test)]
impl<'a> FromIterator<(&'a str, u64)> for VmStructs {
    fn from_iter<T: IntoIterator<Item = (&'a str, u64)>>(values: T) -> Self {
        Self { values: values.into_iter().map(|(name, value)| (name.into(), value)).collect() }
    }
}
