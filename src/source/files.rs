//! Reads rule files and folders.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::Snapshot;
use crate::rules::{Sheet, yaml};

pub struct Files {
    pub(super) paths: Vec<PathBuf>,
    /// The last snapshot, so that a change to one file parses one file.
    parsed: HashMap<Arc<str>, Arc<Sheet>>,
}

/// What the paths held at one moment.
#[derive(PartialEq)]
pub(super) struct Contents(Vec<(PathBuf, Result<Vec<u8>, String>)>);

impl Files {
    pub fn new(paths: Vec<PathBuf>) -> Self {
        Self { paths, parsed: HashMap::new() }
    }

    /// A path that cannot be read, or holds no rules, gives a sheet that says so.
    pub fn load(&mut self) -> Snapshot {
        self.parse(self.read())
    }

    pub(super) fn read(&self) -> Contents {
        let (mut contents, mut seen) = (Vec::new(), HashSet::new());
        let mut empty_folders = Vec::new();
        for path in &self.paths {
            match list(path) {
                Ok(files) if files.is_empty() => empty_folders.push(path.clone()),
                Ok(files) => {
                    let unseen = files.into_iter().filter(|file| seen.insert(real_path(file)));
                    contents.extend(unseen.map(|file| (file.clone(), read(&file).map_err(cannot_read))));
                }
                Err(error) => contents.push((path.clone(), Err(cannot_read(error)))),
            }
        }
        if contents.is_empty() {
            let no_rules = |folder| (folder, Err("this folder has no .yaml or .yml file".into()));
            contents.extend(empty_folders.into_iter().map(no_rules));
        }
        Contents(contents)
    }

    pub(super) fn parse(&mut self, contents: Contents) -> Snapshot {
        let sheet = |(path, bytes): (PathBuf, Result<Vec<u8>, String>)| {
            let name = path.display().to_string();
            match (bytes, self.parsed.get(name.as_str())) {
                (Ok(bytes), Some(known)) if known.digest[..] == Sha256::digest(&bytes)[..] => known.clone(),
                (Ok(bytes), _) => Arc::new(Sheet::parse(&name, &bytes)),
                (Err(message), _) => Arc::new(Sheet::unreadable(&name, message)),
            }
        };
        let snapshot: Snapshot = contents.0.into_iter().map(sheet).collect();
        self.parsed = snapshot.iter().map(|sheet| (sheet.name.clone(), sheet.clone())).collect();
        snapshot
    }
}

impl Contents {
    pub fn real_paths(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().map(|(path, _)| real_path(path))
    }

    pub fn digest(&self) -> [u8; 32] {
        let mut digest = Sha256::new();
        for (path, bytes) in &self.0 {
            digest.update(Sha256::digest(path.as_os_str().as_encoded_bytes()));
            digest.update(Sha256::digest(bytes.as_deref().unwrap_or_else(|error| error.as_bytes())));
        }
        digest.finalize().into()
    }
}

pub(super) fn real_path(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

/// Hidden names are editors' scratch files and a ConfigMap's machinery.
pub(super) fn is_rule_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    !name.starts_with('.') && (name.ends_with(".yaml") || name.ends_with(".yml"))
}

fn list(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !fs::metadata(path)?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| is_rule_file(file) && !file.is_dir());
    files.sort();
    Ok(files)
}

/// Stops one byte past the limit, which is enough for the parser to refuse it.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(yaml::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn cannot_read(error: io::Error) -> String {
    format!("cannot read the rules: {error}")
}
