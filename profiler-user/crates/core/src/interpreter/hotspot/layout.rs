//! Where one libjvm keeps each field that we read.

use super::fields::Offset;
use super::vm_structs::VmStructs;

/// The tables give offsets, but not what the fields mean or how they are encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Jdk {
    V11,
    V17,
    V21,
    V25,
}

impl Jdk {
    pub fn new(major_version: u32) -> Option<Self> {
        match major_version {
            11 => Some(Self::V11),
            17 => Some(Self::V17),
            21 => Some(Self::V21),
            25 => Some(Self::V25),
            _ => None,
        }
    }

    /// Whether a thread of its own frees compiled methods. Later, only a collection does.
    pub fn has_sweeper(self) -> bool {
        self <= Self::V17
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub jdk: Jdk,
    pub heap: HeapLayout,
    pub blob: BlobLayout,
    pub nmethod: NmethodLayout,
    pub method: MethodLayout,
}

#[derive(Clone, Copy, Debug)]
pub struct HeapLayout {
    pub array_len: Offset,
    pub array_data: Offset,
    pub start: Offset,
    pub end: Offset,
    pub segment_map: Offset,
    pub log2_segment_size: Offset,
    pub block_is_used: Offset,
    pub block_header_size: Offset,
}

#[derive(Clone, Copy, Debug)]
pub struct BlobLayout {
    pub name: Offset,
    pub size: Offset,
    /// It is a pointer up to JDK 21, and then a distance from the blob.
    pub code_start: Offset,
    pub code_end_offset: Offset,
    pub frame_words: Offset,
    pub frame_complete: Offset,
}

#[derive(Clone, Copy, Debug)]
pub struct NmethodLayout {
    pub method: Offset,
    pub compile_id: Offset,
    pub state: Offset,
    /// These are pointers up to JDK 21, and then distances from the blob.
    pub deopt_handlers: [Offset; 2],
    pub handlers_offset: Offset,
    pub original_pc_offset: Offset,
    pub pcs_offset: Offset,
    pub tables: TableLayout,
}

/// Where the tables of a compiled method are.
#[derive(Clone, Copy, Debug)]
pub enum TableLayout {
    /// They follow its code, in this order.
    InBlob { metadata_offset: Offset, scopes: Offset, end_offset: Offset },
    /// They are in two allocations of their own.
    Apart {
        mutable: Offset,
        mutable_size: Offset,
        metadata_offset: Offset,
        immutable: Offset,
        immutable_size: Offset,
        scopes_offset: Offset,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct MethodLayout {
    pub const_method: Offset,
    pub pool: Offset,
    pub code_size: Offset,
    pub name_index: Offset,
    pub flags: Offset,
    pub const_method_size: Offset,
    pub pool_holder: Offset,
    pub pool_size: Offset,
    pub class_name: Offset,
    pub class_pool: Offset,
    /// It is in the class in JDK 11, and then in the constant pool.
    pub source_file_index: Offset,
    pub symbol_len: Offset,
    pub symbol_text: Offset,
}

impl Layout {
    /// The error is the name of a field that the tables lack.
    pub fn new(jdk: Jdk, structs: &VmStructs) -> Result<Self, &'static str> {
        let any = |names: &[&'static str]| structs.offset(names).ok_or(names[0]);
        let one = |name| any(&[name]);
        let (memory, low) = (one("CodeHeap::_memory")?, one("VirtualSpace::_low_boundary")?);
        let heap = HeapLayout {
            array_len: any(&["GrowableArrayBase::_len", "GenericGrowableArray::_len"])?,
            array_data: one("GrowableArray<int>::_data")?,
            start: memory.plus(low),
            end: memory.plus(one("VirtualSpace::_high_boundary")?),
            segment_map: one("CodeHeap::_segmap")?.plus(low),
            log2_segment_size: one("CodeHeap::_log2_segment_size")?,
            block_is_used: one("HeapBlock::Header::_used")?,
            block_header_size: one("HeapBlock")?,
        };
        let is_25 = jdk == Jdk::V25;
        let blob = BlobLayout {
            name: one("CodeBlob::_name")?,
            size: one("CodeBlob::_size")?,
            code_start: one(if is_25 {
                "CodeBlob::_code_offset"
            } else {
                "CodeBlob::_code_begin"
            })?,
            code_end_offset: one("CodeBlob::_data_offset")?,
            frame_words: one("CodeBlob::_frame_size")?,
            frame_complete: one("CodeBlob::_frame_complete_offset")?,
        };
        let (deopt_handlers, tables) = if is_25 {
            let tables = TableLayout::Apart {
                mutable: one("CodeBlob::_mutable_data")?,
                mutable_size: one("CodeBlob::_mutable_data_size")?,
                metadata_offset: one("CodeBlob::_relocation_size")?,
                immutable: one("nmethod::_immutable_data")?,
                immutable_size: one("nmethod::_immutable_data_size")?,
                scopes_offset: one("nmethod::_scopes_data_offset")?,
            };
            (["nmethod::_deopt_handler_offset", "nmethod::_deopt_mh_handler_offset"], tables)
        } else {
            let tables = TableLayout::InBlob {
                metadata_offset: one("nmethod::_metadata_offset")?,
                scopes: one("CompiledMethod::_scopes_data_begin")?,
                end_offset: one("nmethod::_dependencies_offset")?,
            };
            let handlers =
                ["CompiledMethod::_deopt_handler_begin", "CompiledMethod::_deopt_mh_handler_begin"];
            (handlers, tables)
        };
        let nmethod = NmethodLayout {
            method: any(&["nmethod::_method", "CompiledMethod::_method"])?,
            compile_id: one("nmethod::_compile_id")?,
            state: one("nmethod::_state")?,
            deopt_handlers: [one(deopt_handlers[0])?, one(deopt_handlers[1])?],
            handlers_offset: one("nmethod::_exception_offset")?,
            original_pc_offset: one("nmethod::_orig_pc_offset")?,
            pcs_offset: one("nmethod::_scopes_pcs_offset")?,
            tables,
        };
        let method = MethodLayout {
            const_method: one("Method::_constMethod")?,
            pool: one("ConstMethod::_constants")?,
            code_size: one("ConstMethod::_code_size")?,
            name_index: one("ConstMethod::_name_index")?,
            flags: any(&["ConstMethod::_flags._flags", "ConstMethod::_flags"])?,
            const_method_size: one("ConstMethod")?,
            pool_holder: one("ConstantPool::_pool_holder")?,
            pool_size: one("ConstantPool")?,
            class_name: one("Klass::_name")?,
            class_pool: one("InstanceKlass::_constants")?,
            source_file_index: one(match jdk {
                Jdk::V11 => "InstanceKlass::_source_file_name_index",
                _ => "ConstantPool::_source_file_name_index",
            })?,
            symbol_len: one("Symbol::_length")?,
            symbol_text: one("Symbol::_body")?,
        };
        Ok(Self { jdk, heap, blob, nmethod, method })
    }
}
