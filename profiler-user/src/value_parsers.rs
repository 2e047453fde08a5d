//! Parsers for the values of options that several commands have.

use std::path::PathBuf;

use clap::builder::{PathBufValueParser, TypedValueParser};

const MAX_FREQUENCY: u32 = 10_000;

pub fn frequency(text: &str) -> Result<u32, String> {
    let text = text.trim().to_ascii_lowercase();
    let number = text.strip_suffix("hz").unwrap_or(&text).trim_end();
    let hertz = match number.strip_suffix('k') {
        _ if number == "max" => Some(MAX_FREQUENCY),
        Some(thousands) => {
            thousands.trim_end().parse::<u32>().ok().map(|count| count.saturating_mul(1000))
        }
        None => number.parse().ok(),
    };
    hertz
        .filter(|hertz| (1..=MAX_FREQUENCY).contains(hertz))
        .ok_or_else(|| format!("give a whole number from 1 to {MAX_FREQUENCY}"))
}

pub fn file_name() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| match path.to_str() {
        Some("-") => Err("this cannot go to standard output; name a file"),
        _ => Ok(path),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frequency_works_as_people_write_it() {
        for (text, hertz) in [("1", 1), ("999Hz", 999), ("4 kHz", 4000), ("max", 10_000)] {
            assert_eq!(frequency(text), Ok(hertz));
        }
        for text in ["0", "10001", "1,000", "9.5", "5000000k"] {
            assert!(frequency(text).is_err(), "{text}");
        }
    }
}
