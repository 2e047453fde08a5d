//! The names of calls, from what `oeedger8r` has generated.

use std::iter;

use super::list;
use super::usage::Loaded;
use crate::addr::Addr;
use crate::image::MappedImage;
use crate::memory::Memory;
use crate::runtime::boundary::{CallKind, CallNames, INDIRECT};
use crate::runtime::edl::{
    Calls, DefinedSymbol, Edl, EdlEnclave, HostEdls, LinkedFile, MAX_EDLS, call,
};
use crate::runtime::{HostProcess, ListedEnclave, ListedImage, edl};

const BUILT_IN: [(CallKind, u64, &str); 8] = [
    (CallKind::Ecall, 0, "OE_ECALL_DESTRUCTOR"),
    (CallKind::Ecall, 1, "OE_ECALL_INIT_ENCLAVE"),
    (CallKind::Ecall, 4, "OE_ECALL_CALL_AT_EXIT_FUNCTIONS"),
    (CallKind::Ocall, 0x8001, "OE_OCALL_THREAD_WAKE"),
    (CallKind::Ocall, 0x8002, "OE_OCALL_THREAD_WAIT"),
    (CallKind::Ocall, 0x8003, "OE_OCALL_MALLOC"),
    (CallKind::Ocall, 0x8004, "OE_OCALL_FREE"),
    (CallKind::Ocall, 0x8005, "OE_OCALL_GET_TIME"),
];

/// The host's functions for the OCALLs above.
const HANDLERS: [&str; 5] =
    ["HandleThreadWake", "HandleThreadWait", "HandleMalloc", "HandleFree", "oe_handle_get_time"];

/// The symbols of these tables have the EDL's name before them. One has the OCALLs' bridges, and
/// the other the ECALLs' names.
const OCALL_TABLE: &str = "_ocall_function_table";
const ECALL_TABLE: &str = "_ecall_info_table";

/// The list of all `oe_enclave_t`, production ones too.
const INSTANCES: &str = "oe_enclave_list_head";
const INSTANCE_MAGIC: u64 = 0x20dc_9846_3a5a_d8b8;

/// An instance has its table after the records of up to 1,024 threads.
const MAX_INSTANCE_BYTES: usize = 66 << 10;
const MAX_INSTANCES: usize = 256;

pub fn call_names(host: &HostProcess) -> Vec<CallNames> {
    let users = users(host);
    let of_users: Vec<_> = users.iter().map(edls).collect();
    let is_complete = of_users.iter().all(Option::is_some);
    let mut edls: Vec<_> = of_users.into_iter().flatten().flatten().collect();
    if let [sole] = &mut edls[..] {
        let ocalls = sole.calls.iter().filter(|((kind, _), _)| *kind == CallKind::Ocall);
        let by_index = ocalls.map(|((_, number), callee)| (number - INDIRECT, callee.clone()));
        sole.switchless
            .extend(by_index.map(|(index, callee)| ((CallKind::SwitchlessOcall, index), callee)));
    }

    let address = |name: &str| users.iter().find_map(|user| user.address_of(name));
    let mut built_in = Calls::from(BUILT_IN.map(|(kind, number, name)| call(kind, number, name)));
    for ((_, callee), handler) in built_in.range_mut((CallKind::Ocall, 0)..).zip(HANDLERS) {
        callee.handler = address(handler);
    }
    let enclaves = match address(INSTANCES) {
        Some(head) => instances(host, head, &edls),
        None => debug_enclaves(host),
    };
    HostEdls { built_in, edls, is_complete, enclaves }.names(host, of_enclave)
}

/// The files that may hold the library or an EDL.
pub fn users(host: &HostProcess) -> Vec<MappedImage> {
    let libraries = edl::users_of(host, "oe_create_", |path| host.is_program(path));
    host.program_image().into_iter().chain(libraries).collect()
}

pub fn has_one_edl(placed: &MappedImage) -> bool {
    LinkedFile::read(&placed.image).is_some_and(|file| ocall_tables(&file).count() == 1)
}

fn ocall_tables<'a>(file: &'a LinkedFile) -> impl Iterator<Item = DefinedSymbol<'a>> {
    file.symbols().filter(|symbol| symbol.name.contains(OCALL_TABLE)).take(MAX_EDLS)
}

/// Returns `None` if the file is stripped, and so may have any EDLs.
fn edls(placed: &MappedImage) -> Option<Vec<Edl>> {
    let (file, bias) = (LinkedFile::read(&placed.image)?, placed.bias());
    let edl = |table: DefinedSymbol| {
        let (mut calls, mut switchless) = (Calls::new(), Calls::new());
        for (index, bridge, callee) in file.ocalls(&file.words(&table.range), "ocall_", bias) {
            switchless.insert((CallKind::SwitchlessOcall, bridge.0), callee.clone());
            calls.insert((CallKind::Ocall, INDIRECT + index), callee);
        }
        // Two EDLs of one name cannot be told apart.
        let wanted = table.name.replace(OCALL_TABLE, ECALL_TABLE);
        let ecalls: Vec<_> =
            file.symbols().filter(|symbol| symbol.name == wanted).take(2).collect();
        let texts = if let [ecalls] = &ecalls[..] { file.words(&ecalls.range) } else { Vec::new() };
        for (text, number) in texts.into_iter().zip(INDIRECT..) {
            let Some(name) = file.string(text) else { continue };
            switchless.extend([call(CallKind::SwitchlessEcall, bias.apply(text).0, &name)]);
            calls.extend([call(CallKind::Ecall, number, name)]);
        }
        Edl { table: bias.apply(table.range.start), calls, switchless }
    };
    Some(ocall_tables(&file).map(edl).collect())
}

/// All enclaves, if the library is in the program and that is not stripped.
pub fn loaded(host: &HostProcess) -> Option<Vec<Loaded>> {
    let head = host.symbol(|path| host.is_program(path), INSTANCES)?;
    Some(listed_instances(host, head))
}

/// An entry of the list has the next entry, a link back, and the instance.
fn listed_instances(host: &HostProcess, head: Addr) -> Vec<Loaded> {
    let entry = |at: u64| host.words::<3>(Addr(at)).ok();
    let entries =
        iter::successors(host.word(head).ok().and_then(entry), |previous| entry(previous[0]));
    let instance = |[_, _, at]: [u64; 3]| {
        let [INSTANCE_MAGIC, path, base, start, size, tcs] = host.words(Addr(at)).ok()? else {
            return None;
        };
        let image =
            Some(Addr(start)..Addr(start).plus(size)).filter(|range| range.contains(&Addr(tcs)))?;
        let (base, path, instance) = (Addr(base), host.path_at(Addr(path)), Some(Addr(at)));
        Some(Loaded { base, image, path, tcss: Vec::new(), is_simulated: false, instance })
    };
    entries.take(MAX_INSTANCES).filter_map(instance).collect()
}

fn instances(host: &HostProcess, head: Addr, edls: &[Edl]) -> Vec<EdlEnclave> {
    let enclave = |Loaded { image: range, path, instance, .. }| EdlEnclave {
        table: instance.and_then(|instance| table_of(host, instance, edls)),
        image: ListedImage { header: range.start, path },
        range,
    };
    listed_instances(host, head).into_iter().map(enclave).collect()
}

/// The places of an instance's later fields depend on the version's limit on threads, so they are
/// looked for in these bytes.
pub fn instance_bytes(host: &HostProcess, instance: Addr) -> Vec<u8> {
    let mut bytes = vec![0; MAX_INSTANCE_BYTES];
    host.read_until_unreadable(instance.plus(8), &mut bytes);
    let next = bytes.as_chunks().0.iter().position(|word| *word == INSTANCE_MAGIC.to_le_bytes());
    bytes.truncate(next.map_or(bytes.len(), |words| 8 * words));
    bytes
}

fn table_of(host: &HostProcess, instance: Addr, edls: &[Edl]) -> Option<Addr> {
    let bytes = instance_bytes(host, instance);
    let mut words = bytes.as_chunks().0.iter().map(|word| Addr(u64::from_le_bytes(*word)));
    words.find(|word| edls.iter().any(|edl| edl.table == *word))
}

/// The debug enclaves are all that a stripped host shows.
fn debug_enclaves(host: &HostProcess) -> Vec<EdlEnclave> {
    let listed = list::read(host).unwrap_or_default();
    let enclave = |enclave: &ListedEnclave| {
        let image = listed.images.iter().find(|image| image.header == enclave.base)?.clone();
        let range = enclave.base..enclave.base.plus(enclave.size?);
        Some(EdlEnclave { range, table: None, image })
    };
    listed.enclaves.iter().filter_map(enclave).collect()
}

fn of_enclave(file: &LinkedFile) -> Calls {
    let table = file.words(&file.image.symbol("oe_ecalls_table").unwrap_or_default());
    let mut calls = file.ecalls(&table, "ecall_", INDIRECT);
    let functions = ["oe_call_host_function", "oe_switchless_call_host_function"];
    calls.extend(edl::code::ocall_proxies(file, functions, INDIRECT));
    calls
}
