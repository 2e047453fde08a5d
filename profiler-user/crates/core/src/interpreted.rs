//! The frames that no ELF image names: those of interpreted programs, and of generated code.

use std::num::NonZeroU32;
use std::sync::Arc;

/// What has supplied a function's name.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    Python,
    Java,
    /// Code of any runtime that a perf map or a jitdump has named.
    Jit,
}

impl Language {
    /// What stands in place of the name of an image.
    pub fn image_name(self) -> &'static str {
        match self {
            Self::Python => "[python]",
            Self::Java => "[java]",
            Self::Jit => "[jit]",
        }
    }
}

/// Its texts come from the target, so they may hold any character.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InterpretedFunction {
    pub language: Language,
    /// The qualified name, such as `JSONDecoder.decode` or `java.util.HashMap.get`.
    pub name: Arc<str>,
    /// The source file, as the program knows it.
    pub file: Option<Arc<str>>,
    pub first_line: Option<NonZeroU32>,
    /// It is false for a runtime's own stubs, which count as native code.
    pub is_application: bool,
}

/// A place in such a function.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InterpretedFrame {
    pub function: Arc<InterpretedFunction>,
    pub line: Option<NonZeroU32>,
    /// Whether a compiler has copied the function into its caller.
    pub is_inlined: bool,
    /// Whether it runs in an enclave, real or simulated.
    pub in_enclave: bool,
}

#[cfg(any(test, feature = "testing"))]
impl InterpretedFrame {
    /// A frame of Python on the host, in a function that begins at line 1.
    pub fn example(name: &str, file: &str, line: u32) -> Self {
        let function = InterpretedFunction {
            language: Language::Python,
            name: name.into(),
            file: Some(file.into()),
            first_line: NonZeroU32::new(1),
            is_application: true,
        };
        let line = NonZeroU32::new(line);
        Self { function: function.into(), line, is_inlined: false, in_enclave: false }
    }
}
