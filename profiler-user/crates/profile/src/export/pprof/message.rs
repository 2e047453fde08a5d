//! The part of pprof's `profile.proto` that we write. Ids begin at 1, and 0 means none.

use prost::Message;

/// An index into [`ProtoProfile::string_table`].
pub type StringIndex = i64;

#[derive(Message)]
pub struct ProtoProfile {
    #[prost(message, repeated, tag = "1")]
    pub sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    pub sample: Vec<ProtoSample>,
    #[prost(message, repeated, tag = "3")]
    pub mapping: Vec<ProtoMapping>,
    #[prost(message, repeated, tag = "4")]
    pub location: Vec<ProtoLocation>,
    #[prost(message, repeated, tag = "5")]
    pub function: Vec<ProtoFunction>,
    #[prost(string, repeated, tag = "6")]
    pub string_table: Vec<String>,
    #[prost(int64, tag = "10")]
    pub duration_nanos: i64,
    #[prost(message, optional, tag = "11")]
    pub period_type: Option<ValueType>,
    #[prost(int64, tag = "12")]
    pub period: i64,
    #[prost(int64, repeated, tag = "13")]
    pub comment: Vec<StringIndex>,
}

#[derive(Clone, Copy, Message)]
pub struct ValueType {
    #[prost(int64, tag = "1")]
    pub kind: StringIndex,
    #[prost(int64, tag = "2")]
    pub unit: StringIndex,
}

#[derive(Message)]
pub struct ProtoSample {
    /// They go from the leaf to the root.
    #[prost(uint64, repeated, tag = "1")]
    pub location_id: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    pub value: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    pub label: Vec<ProtoLabel>,
}

#[derive(Message)]
pub struct ProtoLabel {
    #[prost(int64, tag = "1")]
    pub key: StringIndex,
    #[prost(int64, tag = "2")]
    pub text: StringIndex,
}

#[derive(Message)]
pub struct ProtoMapping {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(int64, tag = "5")]
    pub filename: StringIndex,
    #[prost(bool, tag = "7")]
    pub has_functions: bool,
    #[prost(bool, tag = "8")]
    pub has_filenames: bool,
    #[prost(bool, tag = "9")]
    pub has_line_numbers: bool,
    #[prost(bool, tag = "10")]
    pub has_inline_frames: bool,
}

#[derive(Message)]
pub struct ProtoLocation {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub mapping_id: u64,
    /// The last is the function into which the others were inlined.
    #[prost(message, repeated, tag = "4")]
    pub line: Vec<ProtoLine>,
}

#[derive(Message)]
pub struct ProtoLine {
    #[prost(uint64, tag = "1")]
    pub function_id: u64,
    #[prost(int64, tag = "2")]
    pub line: i64,
}

/// It has no `system_name`, since pprof would then strip `<...>` and `(...)` from the name.
#[derive(Message)]
pub struct ProtoFunction {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(int64, tag = "2")]
    pub name: StringIndex,
    #[prost(int64, tag = "4")]
    pub filename: StringIndex,
}
