//! `weir overrides`. It may run within Weir's own memory limit, so it prints the list as it arrives.

use std::fmt;
use std::io::{self, BufReader, Read};
use std::process::ExitCode;

use anyhow::Result;
use serde::de::{Deserializer, Error, SeqAccess, Visitor};

use super::client::AdminOptions;
use super::output;
use crate::overrides::OverrideSummary;

const ROWS_IN_A_TABLE: usize = 1000;

pub fn run(admin: &AdminOptions) -> Result<ExitCode> {
    let list = BufReader::new(admin.open("overrides")?);
    if admin.format.json {
        let copied = io::copy(&mut list.chain(&b"\n"[..]), &mut io::stdout());
        return output::printed(copied.map(drop));
    }
    serde_json::Deserializer::from_reader(list).deserialize_seq(Tables)?;
    Ok(ExitCode::SUCCESS)
}

struct Tables;

impl<'de> Visitor<'de> for Tables {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of overrides")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let mut rows = Vec::<OverrideSummary>::new();
        while let Some(row) = list.next_element()? {
            if rows.len() == ROWS_IN_A_TABLE {
                print_table(&rows)?;
                rows.clear();
            }
            rows.push(row);
        }
        print_table(&rows)
    }
}

fn print_table<E: Error>(rows: &[OverrideSummary]) -> Result<(), E> {
    let table = output::overrides(rows).unwrap_or("No overrides or blocks are in force".into());
    output::print(table).map(drop).map_err(E::custom)
}
