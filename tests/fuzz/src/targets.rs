//! The parsers of what a target controls, and of what the kernel says of it.

use std::sync::{Arc, LazyLock};

use iced_x86::Register::RDI;
use sgxprof_core::addr::{Addr, Bias, ElfAddr, FileOffset, PAGE};
use sgxprof_core::image::{Content, GoTable, Image, ImageInMemory, MappedImage, thread_local};
use sgxprof_core::mapping::Mapping;
use sgxprof_core::memory::CopiedMemory;
use sgxprof_core::runtime::edl::code::SegmentBytes;
use sgxprof_core::runtime::edl::{LinkedFile, code};
use sgxprof_core::runtime::{assemble, corrections};
use sgxprof_core::sampler::record::TimerRecord;
use sgxprof_core::unwind::{
    CodeRange, EhFrame, FrameState, MAX_FRAMES, MappedRules, Pc, PlainFunction, RecentFirst,
    Register, Rules, UnwindMethod, Unwinder, WalkInput,
};
use sgxprof_live::bpf::parse_change;

/// How many functions or addresses of one input are tried.
const TRIED: usize = 16;

const PROGRAM: &str = r#"
    .file "app_t.c"
    .macro routine name, code
        .type \name, @function; \name: .cfi_startproc; \code; .cfi_endproc; .size \name, . - \name
    .endm
    .globl exported; .protected exported
    routine exported, "push rbx; .cfi_def_cfa_offset 16; .cfi_offset 3, -16; call sgx_ocall; pop rbx; ret"
    routine sgx_ocall, "nop; .cfi_escape 0x0f, 3, 0x77, 8, 6; nop; .cfi_remember_state; ret"
    routine sgx_first, "mov edi, 1; jmp sgx_ocall"
    .type plain, @function; plain: push rbp; sub rsp, 24; add rsp, 24; pop rbp; ret; .size plain, . - plain
    .type table, @object; .section .tdata, "awT"; local: .quad 1
    .data; table: .quad sgx_first, exported; .size table, . - table
"#;

const GO_PROGRAM: &str = r#"
    .Lcode: .fill 64, 1, 0x90
    .section .go.buildinfo, "aw"; .quad 0
    .section .gopclntab, "aw"; .Ltable: .long 0xfffffff1, 0x08010000
    .quad 2, 0, .Lcode, .Lnames - .Ltable, 0, 0, .Ldepths - .Ltable, .Lindex - .Ltable
    .Lnames: .asciz "main.f", "runtime.systemstack"; .Ldepths: .byte 0, 2, 2, 16, 7, 48, 5, 47, 1, 15, 1, 0
    .Lindex: .long 0, 20, 16, 64, 32
    .long 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0
    .long 16, 7, 0, 0, 1, 0, 0, 0, 0, 0, 512
    .zero 128
"#;

fn bytes_of(image: &Image) -> Vec<u8> {
    let (table, _) = image.headers.section_table();
    image.content.source().unwrap().bytes(FileOffset(0), table.offset.0 + table.len).unwrap()
}

/// The file of `source`, and the place of one section in it.
fn with_section(source: &str, name: &str) -> (Vec<u8>, std::ops::Range<usize>) {
    let image = assemble(source, false);
    let file = bytes_of(&image);
    let section = image.headers.sections(&file).unwrap().named(name).unwrap();
    (file, section.offset.0 as usize..section.offset.plus(section.len).0 as usize)
}

fn load(bytes: &[u8]) -> Option<Image> {
    Some(
        Image::load("a.so".into(), Content::Generated(bytes.into()), |_| None)
            .ok()?
            .corrected(corrections),
    )
}

/// Unwinds from each of `starts`, over a stack whose every word leads back there.
fn walk(rules: Arc<Rules>, code: &[u8], starts: impl Iterator<Item = ElfAddr>) -> bool {
    const STACK: u64 = 1 << 40;
    let image = Some(MappedRules { rules, bias: Bias::default() });
    let map = [CodeRange { range: Addr(0)..Addr(u64::MAX), image }];
    let (code, mut unwinder) =
        (CopiedMemory { start: Addr(0), bytes: code }, Unwinder::new(UnwindMethod::Auto));
    let has_caller = |start: ElfAddr| {
        let words = [start.0.wrapping_add(1).to_le_bytes(); 32];
        let stack = CopiedMemory { start: Addr(STACK), bytes: words.as_flattened() };
        let frame = FrameState::new(Pc::Interrupted(Addr(start.0)));
        let mut frame = Register::all().fold(frame, |frame, it| frame.with(it, STACK + 64));
        let (target, mut chain) = (
            WalkInput { map: &RecentFirst::new(&map), stack: &stack, code: &code, entry: None },
            Vec::new(),
        );
        unwinder.walk(&mut frame, 0, &target, &mut chain);
        assert!(chain.len() <= MAX_FRAMES);
        chain.len() > 1
    };
    starts.take(TRIED).map(has_caller).filter(|it| *it).count() > 0
}

pub fn elf_seeds() -> Vec<Vec<u8>> {
    vec![bytes_of(&assemble(PROGRAM, true))]
}

pub fn elf(bytes: &[u8]) -> bool {
    let Some(image) = load(bytes) else { return false };
    image.bias_of_mapping(Addr(PAGE), FileOffset(PAGE));
    image.headers.distinctive_word();
    image.symbols.iter().take(TRIED).for_each(|it| drop(image.symbols.name(it)));
    thread_local::uses(&image);
    for variable in thread_local::variables(&image, "local") {
        thread_local::offset_in_main(&image, &variable);
    }
    walk(image.rules.clone(), bytes, image.symbols.iter().map(|it| it.start))
}

/// An image as it lies in an enclave.
pub fn loaded(bytes: &[u8]) -> bool {
    let memory = CopiedMemory { start: Addr(1 << 20), bytes };
    let Some(image) = ImageInMemory::at(memory.start, &memory) else { return false };
    image.came_from(&bytes.to_vec());
    let image = image.into_image(None).corrected(corrections);
    image.lacks_file();
    walk(image.rules.clone(), bytes, image.rules.eh_frame.function_starts())
}

static GO: LazyLock<(Vec<u8>, std::ops::Range<usize>)> =
    LazyLock::new(|| with_section(GO_PROGRAM, ".gopclntab"));

pub fn go_seeds() -> Vec<Vec<u8>> {
    let mut table = GO.0[GO.1.clone()].to_vec();
    // The loader would fill in the start of the code.
    table[24..32].copy_from_slice(&PAGE.to_le_bytes());
    vec![table]
}

pub fn go_table(table: &[u8]) -> bool {
    let (mut file, place) = GO.clone();
    file[place].iter_mut().zip(table).for_each(|(to, byte)| *to = *byte);
    let image = load(&file).unwrap();
    let Some(table) = GoTable::read(&file, &image.headers) else { return false };
    walk(
        image.rules.clone(),
        &file,
        table.functions().flat_map(|it| it.depths().map(|(at, _)| at.start).last()),
    );
    table.functions().count() > 0
}

pub fn eh_frame_seeds() -> Vec<Vec<u8>> {
    let (file, place) = with_section(PROGRAM, ".eh_frame");
    vec![file[place].into()]
}

pub fn eh_frame(bytes: &[u8]) -> bool {
    let rules =
        Arc::new(Rules::new(EhFrame::new(bytes.into(), ElfAddr(1 << 20)), Vec::new(), ElfAddr(0)));
    let starts =
        rules.eh_frame.function_starts().flat_map(|it| [0, 1, 5].map(|skip| it.plus(skip)));
    walk(rules.clone(), &[], starts)
}

pub fn code_seeds() -> Vec<Vec<u8>> {
    let source = "push rbx; mov rbx, rsp; and rsp, -32; .Lb: call rax; dec rdi; jnz .Lb
        lea rsp, [rbx]; pop rbx; ret";
    let (file, place) = with_section(source, ".text");
    vec![file[place].into()]
}

/// The machine code of a function without rules.
pub fn derived(code: &[u8]) -> bool {
    let function =
        PlainFunction { range: ElfAddr(0)..ElfAddr(code.len() as u64), framed_from: None };
    let rules = Rules::new(EhFrame::default(), vec![function], ElfAddr(1 << 20));
    walk(rules.into(), code, (0..code.len() as u64).step_by(1 + code.len() / 64 * 4).map(ElfAddr))
}

pub fn edl(bytes: &[u8]) -> bool {
    let Some(image) = load(bytes) else { return false };
    let placed = MappedImage::new(image.into(), Bias::default());
    let Some(file) = LinkedFile::read(&placed.image) else { return false };
    let words: Vec<_> =
        file.symbols().take(4 * TRIED).flat_map(|it| file.words(&it.range)).collect();
    let few = &words[..words.len().min(TRIED)];
    few.iter().for_each(|it| drop(file.string(*it)));
    code::proxies(file.image, &SegmentBytes::of_all(file.image), few, RDI);
    code::start_and_returns(&placed, "sgx_first");
    code::ocall_proxies(&file, ["sgx_ocall", "exported"], 1);
    !file.ocalls(&words, "sgx_", Bias::default()).is_empty()
}

pub fn ring_seeds() -> Vec<Vec<u8>> {
    let sample = |raw_words: u64| {
        let raw = [vec![8 * raw_words + 4], vec![1; raw_words as usize]].concat();
        [&[9, 0x1000, 7, 99, 1, 0x1000][..], &raw, &[2], &[3; 18], &[8, 11, 8]].concat()
    };
    let mapped = vec![10, 7, 0x1000, 0x1000, 0, 0, 0, 0, 0, u64::from(b'/'), 7, 99];
    let records = [
        sample(0),
        sample(16),
        sample(32),
        sample(128),
        mapped,
        vec![3, 7, 97, 7, 99],
        vec![7, 7, 7, 99],
    ];
    records.map(|words| words.into_iter().flat_map(u64::to_le_bytes).collect()).into()
}

pub fn ring(bytes: &[u8]) -> bool {
    let Some(TimerRecord::Sample(sample)) = TimerRecord::parse(bytes) else {
        return parse_change(bytes).is_some();
    };
    sample.poll();
    assert!(sample.kernel_frames().count() < bytes.len());
    assert!(sample.user.is_none_or(|it| it.aex.is_some() || it.stack.bytes.len() < bytes.len()));
    true
}

pub fn mapping_seeds() -> Vec<Vec<u8>> {
    ["/lib/x.so (deleted)", "[vdso]", "/dev/sgx_enclave"]
        .map(|name| format!("7000-9000 r-xp 00002000 fe:00 42   {name}").into())
        .into()
}

pub fn mapping(line: &[u8]) -> bool {
    Mapping::parse(line).is_some()
}
