//! YAML as people write it: parsed into a tree that keeps lines, and read into derived structs
//! with every problem reported at once.

mod field;
pub mod manifest;
mod parse;
mod reader;
mod repair;
mod report;
mod scalars;
mod spelling;
mod tree;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

pub use field::{Field, Json, List, OneOrMore};
pub use report::Report;
pub use scalars::{Positive, Span};
pub use spelling::nearest;
pub use tree::{Node, Tree};

use crate::problem::{Location, Problem};

pub const MAX_BYTES: usize = 128 << 20;

/// Stops one byte past the limit, which is enough for `Tree::parse` to refuse the file.
pub fn read_from(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    read_from(File::open(path)?)
}
