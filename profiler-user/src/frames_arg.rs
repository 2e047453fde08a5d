//! The option `--frames`, which `report`, `diff` and `top` share.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use sgxprof_profile::aggregate::ShownFrames;

#[derive(clap::Args, Clone, Copy, Debug)]
pub struct FramesArg {
    /// For a program in Python, Java or JavaScript: all frames, only its own (app), or all but those (native)
    #[arg(long, value_name = "WHICH", default_value = "mixed", ignore_case = true, value_parser = frames())]
    pub frames: ShownFrames,
}

fn frames() -> impl TypedValueParser<Value = ShownFrames> {
    PossibleValuesParser::new(["mixed", "app", "native"])
        .try_map(|name| name.parse::<ShownFrames>())
}
