//! The built-in enclave: its file, its pages and its two ECALLs.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use goblin::elf::Elf;
use sgxprof_core::addr::{Addr, ElfAddr};
use sgxprof_core::memory::Memory;
use sgxprof_live::enclave_memory::ProcessMemory;
use sgxprof_loader::{
    Access, Arguments, Enclave, EntryFunction, Exit, Leaf, Offset, PAGE, Placement, Plan, Region,
    TcsFields,
};
use sgxprof_os::procfs;

std::arch::global_asm!(include_str!("enclave.s"), options(att_syntax, raw));

unsafe extern "C" {
    static sgxprof_enclave_start: u8;
    static sgxprof_enclave_end: u8;
}

/// The functions from the root to the caller of the leaves.
pub const CALLERS: [&str; 4] = ["entry", "outer", "middle", "inner"];
/// The leaf functions, each with its share of their time in percent.
pub const LEAVES: [(&str, f64); 3] = [("share_60", 60.0), ("share_30", 30.0), ("share_10", 10.0)];

/// The ELF file. It is loaded whole, at the enclave's base.
pub fn file() -> &'static [u8] {
    let (start, end) = (&raw const sgxprof_enclave_start, &raw const sgxprof_enclave_end);
    // SAFETY: `enclave.s` puts the two labels around constant bytes of one section.
    unsafe { std::slice::from_raw_parts(start, end.addr() - start.addr()) }
}

pub fn functions() -> Result<Vec<(&'static str, Range<ElfAddr>)>> {
    let elf = Elf::parse(file())?;
    let functions = elf.syms.iter().filter(|symbol| symbol.is_function()).filter_map(|symbol| {
        let range = ElfAddr(symbol.st_value)..ElfAddr(symbol.st_value + symbol.st_size);
        Some((elf.strtab.get_at(symbol.st_name)?, range))
    });
    Ok(functions.collect())
}

fn plan() -> Result<Plan> {
    let image = Region::new(Offset(0), Access::ReadExecute, file());
    let stack = Region::scratch(image.end(), 1);
    let (tcs, entry) = (stack.end(), Offset(Elf::parse(file())?.entry));
    let ssa = Region::new(Offset(tcs.0 + PAGE), Access::ReadWrite, &[0; 2 * PAGE as usize]);
    // The code uses neither FS nor GS.
    let (fs_base, gs_base) = (stack.offset, stack.offset);
    let tcs =
        Region::tcs(tcs, &TcsFields { entry, ssa: ssa.offset, ssa_frames: 2, fs_base, gs_base });
    Ok(Plan { debug: true, ssa_frame_pages: 1, regions: vec![image, stack, tcs, ssa] })
}

pub struct BuiltIn {
    enclave: Enclave,
    entry_function: EntryFunction,
}

impl BuiltIn {
    pub fn load() -> Result<Self> {
        Ok(Self {
            enclave: Enclave::load(&plan()?, Placement::Anywhere)?,
            entry_function: EntryFunction::vdso()?,
        })
    }

    /// Enters it, and reads its file back as a reader would, by EDBGRD.
    pub fn try_out(&self) -> Result<()> {
        self.spin(1, 0)?;
        let mut read = vec![0; file().len()];
        let base = Addr(self.enclave.address(Offset(0)));
        let memory =
            ProcessMemory::open(procfs::own_pid()).context("cannot open /proc/self/mem")?;
        memory.note_enclave_code(&(base..base.plus(PAGE)));
        memory.await_mirror();
        ensure!(memory.read(base, &mut read).is_ok(), "a debug enclave runs, but cannot be read");
        ensure!(read == file(), "a debug enclave runs, but reading it gives wrong bytes");
        Ok(())
    }

    /// Each round calls the three leaves.
    pub fn spin(&self, rounds: u64, seed: u64) -> Result<()> {
        // SAFETY: without an address, the enclave writes only to its own stack.
        unsafe { self.call(Arguments { rdi: rounds, rsi: 0, rdx: seed }) }
    }

    /// Writes to each whole page.
    pub fn touch(&self, pages: &mut [u8]) -> Result<()> {
        let (rdi, rsi) = (pages.len() as u64 / PAGE, pages.as_mut_ptr() as u64);
        // SAFETY: the enclave writes within `pages`, which we hold alone.
        unsafe { self.call(Arguments { rdi, rsi, rdx: 0 }) }
    }

    /// # Safety
    /// `rsi` is zero, or the address of `rdi` pages that the enclave may write to.
    unsafe fn call(&self, arguments: Arguments) -> Result<()> {
        ensure!(arguments.rdi > 0, "an ECALL needs some work");
        // SAFETY: the caller's promise. The entry point restores rsp, and never changes rbp.
        let exit =
            unsafe { self.entry_function.enter(self.enclave.threads()[0], Leaf::Enter, arguments) };
        ensure!(exit == Exit::Left, "a debug enclave loads, but entering it fails: {exit:x?}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use gimli::{BaseAddresses, CfaRule, EhFrame, LittleEndian, UnwindContext, UnwindSection};

    use super::*;

    #[test]
    fn each_function_has_a_name_and_rules_that_match_its_code() {
        let (elf, functions) = (Elf::parse(file()).unwrap(), functions().unwrap());
        let known = CALLERS.into_iter().chain(LEAVES.map(|leaf| leaf.0)).chain(["touch_pages"]);
        assert!(functions.iter().map(|function| function.0).eq(known), "{functions:?}");
        assert_eq!(functions[0].1.start.0, elf.entry);

        let mut sections = elf.section_headers.iter();
        let section =
            sections.find(|header| &elf.shdr_strtab[header.sh_name] == ".eh_frame").unwrap();
        let table = EhFrame::new(&file()[section.file_range().unwrap()], LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(section.sh_addr);
        let cfa = |at| {
            let (mut context, cie) = (UnwindContext::new(), EhFrame::cie_from_offset);
            match *table.unwind_info_for_address(&bases, &mut context, at, cie).unwrap().cfa() {
                CfaRule::RegisterAndOffset { offset, .. } => offset,
                CfaRule::Expression(_) => panic!("an expression at {at:#x}"),
            }
        };
        for (name, range) in &functions[1..] {
            let (start, end) = (range.start.0, range.end.0);
            let [0x48, 0x83, 0xec, frame, ..] = file()[start as usize..] else { panic!("{name}") };
            let inside = i64::from(frame) + 8;
            assert_eq!([start, start + 4, end - 2, end - 1].map(cfa), [8, inside, inside, 8]);
        }
    }
}
