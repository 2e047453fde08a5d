//! The instructions of one stretch of code, each with its source line and its samples.

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use sgxprof_core::addr::{Addr, ElfAddr};
use sgxprof_core::image::Image;
use sgxprof_core::place::Place;

use super::disassembly::{Decoded, Syntax, disassemble};
use super::samples::{Holder, HolderSamples, Sampled};
use crate::aggregate::identity_at;
use crate::model::{CodeAddress, Function, RecordedCode};

/// The largest functions of interpreters and databases have some 100 KiB.
const MAX_CODE_BYTES: u64 = 4 << 20;

const NO_CODE: &str = "only the names of that image were found. Name its file with --image";

#[derive(Debug, Serialize)]
pub struct Listing<'a> {
    /// The function whose code this is. Another one than was asked for has that one inlined.
    pub function: String,
    pub image: &'a str,
    pub place: Place,
    #[serde(flatten)]
    pub sampled: Sampled,
    pub instructions: Vec<Instruction>,
}

#[derive(Debug, Serialize)]
pub struct Instruction {
    /// Its address in the image's file, as objdump and perf show it.
    pub address: Addr,
    pub text: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The text of that line.
    pub source: Option<String>,
    /// The innermost function, if the compiler has inlined it here.
    pub inlined: Option<String>,
    #[serde(flatten)]
    pub sampled: Sampled,
}

impl<'a> Listing<'a> {
    /// The error says why there are no instructions.
    pub fn new(
        wanted: &Function,
        (holder, samples): (&Holder<'a>, &HolderSamples),
        code: &mut RecordedCode,
        syntax: Syntax,
    ) -> Result<Self> {
        ensure!(
            holder.place != Place::Kernel,
            "a recording has only the names of the kernel's functions"
        );
        let image = code.image_with_code(holder.image).context(NO_CODE)?;
        let function = identity_at(image, holder.image_name, holder.range.start).name.to_string();
        let mut decoded =
            disassemble(holder.range.start, &bytes(image, holder)?, &samples.executed, syntax);
        for instruction in &mut decoded {
            let outside = instruction.target.filter(|target| !holder.range.contains(target));
            instruction.text += &outside.and_then(|at| label(image, at)).unwrap_or_default();
        }
        let mut instructions = Vec::new();
        for Decoded { range, text, .. } in decoded {
            let mut sampled = Sampled::default();
            samples.by_address.range(range.clone()).for_each(|(_, part)| sampled.add(*part));
            let scopes = code.functions_at(CodeAddress { image: holder.image, at: range.start });
            let is_wanted =
                scopes.iter().any(|(identity, _)| identity.name == wanted.identity.name);
            let is_inlined = scopes.len() > 1;
            let Some((innermost, source)) = scopes.into_iter().next() else { continue };
            if is_wanted || !sampled.is_empty() {
                instructions.push(Instruction {
                    address: Addr(range.start.0),
                    text,
                    line: source.as_ref().map(|source| source.line),
                    file: source.map(|source| source.file.to_string()),
                    source: None,
                    inlined: is_inlined.then(|| innermost.name.to_string()),
                    sampled,
                });
            }
        }
        Ok(Self {
            function,
            image: holder.image_name,
            place: holder.place,
            sampled: samples.all,
            instructions,
        })
    }
}

fn bytes(image: &Image, holder: &Holder) -> Result<Vec<u8>> {
    let len = holder.range.end.above(holder.range.start).unwrap_or(0);
    ensure!(len <= MAX_CODE_BYTES, "it has over {} MiB of code", MAX_CODE_BYTES >> 20);
    let mut bytes = vec![0; len as usize];
    image.read(holder.range.start, &mut bytes).context(NO_CODE)?;
    ensure!(image.is_unchanged(), "its file was overwritten meanwhile. Run this again");
    Ok(bytes)
}

/// What follows the address of a call or a jump.
fn label(image: &Image, at: ElfAddr) -> Option<String> {
    let symbol = image.symbols.at(at)?;
    let name = image.symbols.identity(symbol).name;
    Some(match at.above(symbol.start)? {
        0 => format!(" <{name}>"),
        offset => format!(" <{name}+{offset:#x}>"),
    })
}
