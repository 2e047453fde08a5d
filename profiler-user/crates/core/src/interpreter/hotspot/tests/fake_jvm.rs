//! A small JVM in fake memory, with the offsets of JDK 17.

use super::super::attach;
use super::super::layout::Jdk;
use super::super::names::JavaNames;
use super::super::numbers::encode;
use super::super::stubs::StubRoutines;
use super::super::vm_structs::VmStructs;
use crate::addr::Addr;
use crate::memory::fake::FakeMemory;

const STATICS: u64 = 0x1000;
const JAVA_HEAP: Addr = Addr(0x1100);
const CODE_HEAP: u64 = 0x2000;
const SEGMENT_MAP: Addr = Addr(0x3000);
const CODE: Addr = Addr(0x10_0000);
const SEGMENT_BYTES: u64 = 128;
/// From the start of a blob.
const CODE_OFFSET: u64 = 0x170;
pub const ORIGINAL_PC_OFFSET: u64 = 8;

const FIELDS: &str = "CodeHeap::_memory 8 CodeHeap::_segmap 120 CodeHeap::_log2_segment_size 256 \
    VirtualSpace::_low_boundary 0 VirtualSpace::_high_boundary 8 GrowableArrayBase::_len 0 \
    GrowableArray<int>::_data 8 HeapBlock::Header::_used 8 HeapBlock 16 CodeBlob::_name 96 \
    CodeBlob::_size 12 CodeBlob::_code_begin 32 CodeBlob::_data_offset 24 CodeBlob::_frame_size 28 \
    CodeBlob::_frame_complete_offset 20 CompiledMethod::_method 112 \
    CompiledMethod::_scopes_data_begin 120 CompiledMethod::_deopt_handler_begin 128 \
    CompiledMethod::_deopt_mh_handler_begin 136 nmethod::_exception_offset 240 \
    nmethod::_metadata_offset 260 nmethod::_scopes_pcs_offset 268 nmethod::_dependencies_offset 272 \
    nmethod::_orig_pc_offset 300 nmethod::_compile_id 304 nmethod::_state 315 \
    Method::_constMethod 8 ConstMethod::_constants 8 ConstMethod::_flags 28 \
    ConstMethod::_code_size 32 ConstMethod::_name_index 34 ConstMethod 48 \
    ConstantPool::_pool_holder 24 ConstantPool::_source_file_name_index 54 ConstantPool 72 \
    Klass::_name 24 InstanceKlass::_constants 232 Symbol::_length 4 Symbol::_body 6 \
    CollectedHeap::_total_collections 64 Abstract_VM_Version::_vm_major_version 4096 \
    CodeCache::_heaps 4104 StubRoutines::_call_stub_return_address 4112";

pub struct FakeJvm {
    pub memory: FakeMemory,
    /// It serves as a symbol's hash, and as the number of a compilation.
    counter: u32,
}

/// A method, and the index of a bytecode in it.
pub type Scope = (Addr, u32);

impl FakeJvm {
    pub fn new(major_version: u64) -> Self {
        let mut memory = FakeMemory::default();
        memory.put_words(
            Addr(STATICS),
            &[major_version, STATICS + 24, 1, 1, STATICS + 40, CODE_HEAP],
        );
        memory.put_words(Addr(CODE_HEAP + 8), &[CODE.0, CODE.0 + 1024 * SEGMENT_BYTES]);
        memory.put_words(Addr(CODE_HEAP + 120), &[SEGMENT_MAP.0]);
        memory.put_words(Addr(CODE_HEAP + 256), &[7]);
        memory.put(SEGMENT_MAP, &[0xff; 1024]);
        Self { memory, counter: 0 }
    }

    /// `missing` is a field that the tables lack.
    pub fn attach_without(&self, missing: &str) -> Result<JavaNames, String> {
        let words = Vec::from_iter(FIELDS.split_whitespace());
        let listed = words.chunks(2).filter(|pair| pair[0] != missing);
        let structs = VmStructs::from_iter(listed.map(|pair| (pair[0], pair[1].parse().unwrap())));
        let reader = attach(&structs, JAVA_HEAP, &self.memory)?.expect("it has started");
        Ok(JavaNames::new(reader, StubRoutines::default(), false))
    }

    pub fn attach(&self) -> JavaNames {
        self.attach_without("").unwrap()
    }

    pub fn collect(&mut self) {
        self.counter += 1;
        self.put_u32(JAVA_HEAP.plus(64), self.counter);
    }

    fn put_u32(&mut self, at: Addr, value: u32) {
        self.memory.put(at, &value.to_le_bytes());
    }

    fn symbol(&mut self, at: Addr, text: &str) -> u64 {
        self.counter += 1;
        self.put_u32(at, self.counter << 16 | 1);
        self.memory.put(at.plus(4), &[&[text.len() as u8, 0], text.as_bytes()].concat());
        at.0
    }

    /// Loads a class with one method into the page at `at`. Its bytecodes 0, 4 and 8 begin the
    /// lines 300, 301 and 303. Returns the address of its bytecodes.
    pub fn load(&mut self, at: Addr, class_name: &str, name: &str) -> Addr {
        let [const_method, pool, class] = [0x100, 0x200, 0x300].map(|offset| at.plus(offset));
        let [class_name, name, file] = [(0x500, class_name), (0x600, name), (0x700, "App.java")]
            .map(|(offset, text)| self.symbol(at.plus(offset), text));
        self.memory.put_words(at.plus(8), &[const_method.0]);
        self.memory.put_words(const_method.plus(8), &[pool.0, 0, 1 << 32, 1 << 16 | 16]);
        let lines = [&[0xff, 0], &encode(600, Jdk::V17)[..], &[4 << 3 | 1, 4 << 3 | 2, 0]].concat();
        self.memory.put(const_method.plus(48 + 16), &lines);
        self.memory.put_words(pool.plus(24), &[class.0, 0, 0, 2 << 48, 0, 0, 0, name, file]);
        self.memory.put_words(class.plus(24), &[class_name]);
        self.memory.put_words(class.plus(232), &[pool.0]);
        const_method.plus(48)
    }

    /// Makes a blob of 8 segments, and returns the address of its code.
    pub fn blob(&mut self, segment: u64, name: &str, code: &[u8]) -> Addr {
        let blob = CODE.plus(segment * SEGMENT_BYTES + 16);
        let name_at = Addr(0x8_0000 + 32 * segment);
        self.memory.put(SEGMENT_MAP.plus(segment), &[0, 1, 2, 3, 4, 5, 6, 7]);
        self.memory.put(name_at, &[name.as_bytes(), &[0]].concat());
        self.memory.put(blob, &[0; CODE_OFFSET as usize]);
        self.memory.put_words(blob.minus(16), &[8, 1]);
        self.put_u32(blob.plus(20), u32::MAX);
        self.put_u32(blob.plus(24), CODE_OFFSET as u32 + code.len() as u32);
        self.memory.put_words(blob.plus(32), &[blob.0 + CODE_OFFSET]);
        self.memory.put_words(blob.plus(96), &[name_at.0]);
        self.memory.put(blob.plus(CODE_OFFSET), code);
        blob.plus(CODE_OFFSET)
    }

    /// Like the JVM, it changes nothing but the block's header.
    pub fn free(&mut self, code: Addr) {
        self.memory.put_words(code.minus(CODE_OFFSET + 8), &[0]);
    }

    /// Makes a compiled method with a frame of 48 bytes, and one stop whose `scopes` go from the
    /// outermost on. Its last byte is its handler for deoptimised frames.
    pub fn compile(
        &mut self,
        segment: u64,
        code: &[u8],
        prologue: u32,
        stop: u32,
        scopes: &[Scope],
    ) -> Addr {
        let start = self.blob(segment, "nmethod", code);
        let blob = start.minus(CODE_OFFSET);
        let (mut data, mut last) = (vec![0xff], 0);
        for (place, (method, index)) in (1..).zip(scopes) {
            self.memory.put_words(blob.plus(0x1f8 + 8 * u64::from(place)), &[method.0]);
            let caller = std::mem::replace(&mut last, data.len() as u32);
            data.extend([caller, place, index + 1].iter().flat_map(|it| encode(*it, Jdk::V17)));
        }
        self.memory.put(blob.plus(0x280), &data);
        self.memory
            .put(blob.plus(0x300), bytemuck::bytes_of(&[u32::MAX, 0, 0, 0, stop, last, 0, 0]));
        let handler = start.0 + code.len() as u64 - 1;
        self.memory.put_words(blob.plus(112), &[scopes[0].0.0, blob.0 + 0x280, handler]);
        self.counter += 1;
        let tables = [(260, 0x200), (268, 0x300), (272, 0x320), (300, ORIGINAL_PC_OFFSET as u32)];
        for (offset, value) in [(20, prologue), (28, 6), (304, self.counter)].iter().chain(&tables)
        {
            self.put_u32(blob.plus(*offset), *value);
        }
        start
    }
}
