//! Which files a path stands for.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::yaml;

/// A file, or a folder of them.
#[derive(Clone)]
pub struct RulePath {
    pub path: PathBuf,
    pub selection: Selection,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Selection {
    /// The folder's .yaml and .yml files.
    Yaml,
    /// Files of any name, in subfolders too, as envoyproxy/ratelimit takes them.
    All {
        with_hidden: bool,
        /// Beside `config`, that is `config.yaml` and `config.d`. It need not exist itself.
        with_namesakes: bool,
    },
}

impl RulePath {
    pub fn new(path: impl Into<PathBuf>, selection: Selection) -> Self {
        Self {
            path: path.into(),
            selection,
        }
    }

    pub fn list(&self) -> io::Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for top in self.tops()? {
            if fs::metadata(&top)?.is_dir() {
                self.selection.gather(&top, &mut files)?;
            } else {
                files.push(top);
            }
        }
        files.sort();
        Ok(files)
    }

    fn tops(&self) -> io::Result<Vec<PathBuf>> {
        let (
            Selection::All {
                with_namesakes: true,
                ..
            },
            Some(parent),
            Some(name),
        ) = (self.selection, self.path.parent(), self.path.file_name())
        else {
            return Ok(vec![self.path.clone()]);
        };
        let mut tops = Vec::new();
        for entry in fs::read_dir(Path::new(".").join(parent))? {
            let found = entry?.file_name();
            let rest = found
                .as_encoded_bytes()
                .strip_prefix(name.as_encoded_bytes());
            if let Some([] | [b'.', ..]) = rest {
                tops.push(parent.join(found));
            }
        }
        Ok(tops)
    }
}

impl Selection {
    fn gather(self, folder: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
        for entry in fs::read_dir(folder)? {
            let entry = entry?.path();
            match self {
                Self::Yaml if is_rule_file(&entry) && !entry.is_dir() => files.push(entry),
                Self::Yaml => {}
                Self::All { with_hidden, .. }
                    if is_hidden(&entry) && !(with_hidden && may_hold_rules(&entry)) => {}
                Self::All { .. } if entry.is_dir() => self.gather(&entry, files)?,
                Self::All { .. } => files.push(entry),
            }
        }
        Ok(())
    }
}

fn name(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_encoded_bytes()
}

fn is_hidden(path: &Path) -> bool {
    name(path).starts_with(b".")
}

/// Most hidden names are editors' scratch files, git's, and a ConfigMap's machinery.
fn may_hold_rules(hidden: &Path) -> bool {
    if hidden.is_dir() {
        return !name(hidden).starts_with(b"..") && name(hidden) != b".git";
    }
    let names_a_domain =
        |bytes: Vec<u8>| str::from_utf8(&bytes).is_ok_and(|text| text.contains("domain"));
    yaml::read(hidden).is_ok_and(names_a_domain)
}

pub(super) fn is_rule_file(path: &Path) -> bool {
    !is_hidden(path)
        && path
            .extension()
            .is_some_and(|end| end.eq_ignore_ascii_case("yaml") || end.eq_ignore_ascii_case("yml"))
}
