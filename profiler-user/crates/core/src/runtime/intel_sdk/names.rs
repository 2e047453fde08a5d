//! The names of calls, from what `sgx_edger8r` has generated.

use std::path::Path;

use iced_x86::Register;

use super::sites::SWITCHLESS_ECALL;
use super::{list, sites};
use crate::addr::{Addr, ElfAddr};
use crate::image::MappedImage;
use crate::runtime::HostProcess;
use crate::runtime::boundary::{CallKind, CallNames};
use crate::runtime::edl::code::SegmentBytes;
use crate::runtime::edl::{
    Calls, DefinedSymbol, Edl, HostEdls, LinkedFile, MAX_EDLS, call, code, users_of,
};

const BUILT_IN: [(CallKind, i32, &str); 10] = [
    (CallKind::Ecall, -1, "ECMD_INIT_ENCLAVE"),
    (CallKind::Ecall, -4, "ECMD_MKTCS"),
    (CallKind::Ecall, -5, "ECMD_UNINIT_ENCLAVE"),
    (CallKind::Ecall, -6, "ECMD_ECALL_PTHREAD"),
    (CallKind::Ocall, -2, "EDMM_TRIM"),
    (CallKind::Ocall, -3, "EDMM_TRIM_COMMIT"),
    (CallKind::Ocall, -4, "EDMM_MODPR"),
    (CallKind::Ocall, -5, "EDMM_MPROTECT"),
    (CallKind::Ocall, -6, "EDMM_ALLOC"),
    (CallKind::Ocall, -7, "EDMM_MODIFY"),
];

/// The table's symbol is this prefix and the EDL's name. The table has a count and then the
/// bridges, whose names begin with the EDL's.
const OCALL_TABLE: &str = "ocall_table_";

/// `users` are the files that may make ECALLs.
pub fn call_names(
    host: &HostProcess,
    users: &[MappedImage],
    holds_urts: impl Fn(&Path) -> bool,
) -> Vec<CallNames> {
    let of_users: Vec<_> = users.iter().map(edls).collect();
    let is_complete = of_users.iter().all(Option::is_some);
    let built_in = BUILT_IN.map(|(kind, number, name)| call(kind, (number as u32).into(), name));
    let enclaves = list::with_tables(host, &holds_urts);
    let tables: Vec<_> = enclaves.iter().map(|enclave| enclave.table).collect();
    let mut edls: Vec<_> = of_users.into_iter().flatten().flatten().collect();
    if let Some((_, table)) = sites::sole_handover(&users_of(host, SWITCHLESS_ECALL, holds_urts))
        && let Some(edl) = edls.iter_mut().find(|edl| edl.table == table)
    {
        edl.switchless.extend(switchless_ecalls(Addr(0), &edl.calls));
    }
    let declared = HostEdls { built_in: built_in.into(), edls, is_complete, enclaves };
    let mut names = declared.names(host, of_enclave);

    // A stripped host's switchless ECALLs have their names from the enclave.
    let known = tables.into_iter().zip(&names[1..]);
    let known = known.filter_map(|(table, names)| Some(switchless_ecalls(table?, &names.calls)));
    let known: Calls = known.flatten().collect();
    names[0].calls.extend(known);
    names
}

pub fn ocall_tables<'a>(file: &'a LinkedFile) -> impl Iterator<Item = DefinedSymbol<'a>> {
    file.symbols().filter(|symbol| symbol.name.starts_with(OCALL_TABLE)).take(MAX_EDLS)
}

/// Returns `None` if the file is stripped, and so may have any EDLs.
fn edls(placed: &MappedImage) -> Option<Vec<Edl>> {
    let file = LinkedFile::read(&placed.image)?;
    let mut code = None;
    let edl = |table: DefinedSymbol| {
        let code = code.get_or_insert_with(|| SegmentBytes::of_code(file.image));
        let (start, bias) = (table.range.start, placed.bias());
        // Only proxies can name a table that is local to the generated file.
        let is_apart = table.source.is_some_and(|source| source.ends_with("_u.c"));
        let proxies = is_apart.then(|| code::proxies(file.image, code, &[start], Register::RSI));
        let ecall = |(index, name)| call(CallKind::Ecall, index, name);
        let mut calls: Calls = proxies.into_iter().flatten().map(ecall).collect();
        let mut switchless = switchless_ecalls(bias.apply(start), &calls);

        let prefix = table.name[OCALL_TABLE.len()..].split('.').next().unwrap_or_default();
        let bridges = counted(&file.words(&table.range), 1);
        for (index, bridge, callee) in file.ocalls(&bridges, &format!("{prefix}_"), bias) {
            switchless.insert((CallKind::SwitchlessOcall, bridge.0), callee.clone());
            calls.insert((CallKind::Ocall, index), callee);
        }
        Edl { table: bias.apply(start), calls, switchless }
    };
    Some(ocall_tables(&file).map(edl).collect())
}

/// Numbers the ECALLs in `calls` as switchless ones. With a `table` of 0, they are numbered by
/// their indices.
fn switchless_ecalls(table: Addr, calls: &Calls) -> Calls {
    let declared = calls.range((CallKind::Ecall, 0)..=(CallKind::Ecall, i32::MAX as u64));
    let numbered =
        declared.map(|((_, index), callee)| (sites::switchless_number(table, *index), callee));
    numbered.map(|(number, callee)| ((CallKind::SwitchlessEcall, number), callee.clone())).collect()
}

/// The first word of each entry, in a table that begins with the number of its entries.
fn counted(table: &[ElfAddr], entry_words: usize) -> Vec<ElfAddr> {
    let Some((count, entries)) = table.split_first() else { return Vec::new() };
    entries.iter().step_by(entry_words).take(count.0 as usize).copied().collect()
}

fn of_enclave(file: &LinkedFile) -> Calls {
    let table = file.words(&file.image.symbol("g_ecall_table").unwrap_or_default());
    let mut calls = file.ecalls(&counted(&table, 2), "sgx_", 0);
    calls.extend(code::ocall_proxies(file, ["sgx_ocall", "sgx_ocall_switchless"], 0));
    calls
}
