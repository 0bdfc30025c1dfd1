//! The text of the script that counts, put together from `lua/`.

use std::sync::LazyLock;

use foldhash::HashMap;
use regex::{Captures, Regex};

const SOURCE: &str = concat!(
    include_str!("lua/clock.lua"),
    include_str!("lua/prelude.lua"),
    include_str!("lua/sliding_window.lua"),
    include_str!("lua/fixed_window.lua"),
    include_str!("lua/bucket.lua"),
    include_str!("lua/concurrency.lua"),
    include_str!("lua/stored.lua"),
    include_str!("lua/counter.lua"),
    "function rare()\n",
    include_str!("lua/rare/prelude.lua"),
    include_str!("lua/rare/sliding_window.lua"),
    include_str!("lua/rare/marks.lua"),
    include_str!("lua/rare/credit.lua"),
    include_str!("lua/rare/upkeep.lua"),
    "function rare() return exports end\nreturn exports\nend\n",
    include_str!("lua/batch.lua"),
);

pub static TEXT: LazyLock<String> = LazyLock::new(|| inline_constants(SOURCE));
pub static HASH: LazyLock<String> = LazyLock::new(|| redis::Script::new(&TEXT).get_hash().into());

/// Lua has no constants: each run would allocate every one that a function uses. So a local in
/// capitals is replaced by its literal, anywhere in the script.
fn inline_constants(source: &str) -> String {
    let pattern = |text| Regex::new(text).expect("the pattern is valid");
    let mut literals = HashMap::default();
    let note = |line: &Captures| {
        let split = |part: usize| line[part].split(", ").map(String::from);
        literals.extend(split(1).zip(split(2)));
        ""
    };
    let declaration = pattern(r"(?m-u)^ *local ([A-Z_, ]+) = ((?:[\w'<]|, )+)");
    let rest = declaration.replace_all(source, note);
    let literal = |name: &Captures| {
        literals
            .get(&name[0])
            .map_or(&name[0], String::as_str)
            .to_owned()
    };
    pattern(r"(?-u)\b[A-Z_]+\b")
        .replace_all(&rest, literal)
        .into()
}
