//! The runs that are recorded.

pub struct Run {
    pub name: &'static str,
    /// The run ends after this many ticks, or with its program.
    pub ticks: usize,
    pub program: Program,
}

pub enum Program {
    /// `programs/host.c` with an enclave. The words are those of `launch::EnclaveOptions`.
    Enclave(&'static str),
    /// A program, and the other files that it uses.
    Ordinary(&'static str),
}

const fn enclave(name: &'static str, ticks: usize, options: &'static str) -> Run {
    Run { name, ticks, program: Program::Enclave(options) }
}

const fn ordinary(name: &'static str, ticks: usize, files: &'static str) -> Run {
    Run { name, ticks, program: Program::Ordinary(files) }
}

pub const RUNS: &[Run] = &[
    enclave("trees", 60, "enclave.elf trees"),
    enclave("trees-fp", 60, "enclave-fp.elf trees"),
    enclave("shares", 110, "enclave.elf shares"),
    enclave("shares-fp", 40, "enclave-fp.elf shares"),
    enclave("shares-no-tables", 40, "enclave-no-tables.elf shares"),
    enclave("recursion-300", 20, "enclave.elf recursion --stack-pages 13"),
    enclave("recursion-300-fp", 20, "enclave-fp.elf recursion --stack-pages 15"),
    enclave("recursion-1000", 12, "enclave.elf recursion --parameter 1000 --stack-pages 41"),
    enclave("recursion-1500", 12, "enclave.elf recursion --parameter 1500 --stack-pages 60"),
    enclave("recursion-1500-fp", 12, "enclave-fp.elf recursion --parameter 1500 --stack-pages 66"),
    enclave("odd-frames", 30, "enclave.elf odd_frames"),
    enclave("missing-table", 30, "enclave.elf missing_table"),
    enclave("misaligned-pointer", 30, "enclave-fp.elf misaligned_pointer"),
    enclave("circular-pointer", 30, "enclave-fp.elf circular_pointer"),
    enclave(
        "far-ssa",
        40,
        "enclave.elf shares --ssa-frame-pages 3 --far-ssa --image-gap-pages 37 --threads 3",
    ),
    enclave("base-zero", 30, "enclave.elf shares --base-zero --image-gap-pages 16"),
    enclave("production", 30, "enclave.elf shares --production"),
    enclave("no-file", 30, "enclave.elf shares --no-file"),
    enclave(
        "plugins",
        40,
        "enclave.elf plugins --parameter 5000000 --heap-pages 4 --executable-heap \
         --plugin first.so --plugin second.so",
    ),
    enclave("jit", 30, "enclave.elf jit --heap-pages 2 --executable-heap"),
    enclave("exceptions", 30, "enclave.elf exceptions"),
    enclave("page-faults", 40, "enclave.elf page_faults"),
    enclave("ocalls", 40, "enclave.elf ocalls"),
    enclave("labels", 60, "labels.elf labels"),
    enclave("looping-stack", 20, "garbage.elf looping_stack"),
    enclave("endless-stack", 20, "garbage.elf endless_stack"),
    enclave("costly-rules", 20, "garbage.elf costly_rules"),
    enclave("wild-stack", 20, "garbage.elf wild_stack"),
    enclave("wild-ssa", 20, "garbage.elf wild_ssa"),
    ordinary("32-bit", 40, "program32"),
    ordinary("processes", 200, "before-exec after-exec first.so second.so"),
];
