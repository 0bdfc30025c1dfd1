//! Reads rule files and folders.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use sha2::{Digest, Sha256};

use crate::model::Algorithm;
use crate::rules::RuleFile;
use crate::yaml;

pub struct Files {
    pub(super) paths: Vec<PathBuf>,
    /// Takes files of any name, and goes into subfolders.
    pub takes_all: bool,
    default_algorithm: Algorithm,
    /// The last rule files, so that a change to one file parses one file.
    parsed: HashMap<Arc<str>, Arc<RuleFile>>,
}

/// What the paths held at one moment.
#[derive(PartialEq)]
pub(super) struct Contents(Vec<(PathBuf, Result<Vec<u8>, String>)>);

impl Files {
    pub fn new(paths: Vec<PathBuf>, default_algorithm: Algorithm) -> Self {
        Self {
            paths,
            takes_all: false,
            default_algorithm,
            parsed: HashMap::new(),
        }
    }

    /// For commands, which look inside Kubernetes manifests too. A path that cannot be read gives
    /// a rule file that says so.
    pub fn load_with_manifests(&self) -> Vec<RuleFile> {
        let find = |(path, bytes): (PathBuf, Result<Vec<u8>, String>)| {
            let name = path.display().to_string();
            match bytes {
                Ok(bytes) => RuleFile::find_all(&name, &bytes, self.default_algorithm),
                Err(message) => vec![unreadable(&name, message)],
            }
        };
        self.read().0.into_iter().flat_map(find).collect()
    }

    /// There is no file at all, as opposed to a wrong one.
    pub fn are_absent(&self) -> bool {
        self.paths.iter().all(|path| {
            !path.exists() || list(path, self.takes_all).is_ok_and(|files| files.is_empty())
        })
    }

    pub(super) fn read(&self) -> Contents {
        let (mut contents, mut seen) = (Vec::new(), HashSet::new());
        let mut empty_folders = Vec::new();
        for path in &self.paths {
            match list(path, self.takes_all) {
                Ok(files) if files.is_empty() => empty_folders.push(path.clone()),
                Ok(files) => {
                    let unseen = files
                        .into_iter()
                        .filter(|file| seen.insert(real_path(file)));
                    contents.extend(
                        unseen.map(|file| (file.clone(), yaml::read(&file).map_err(cannot_read))),
                    );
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

    pub(super) fn parse(&mut self, contents: Contents) -> Vec<Arc<RuleFile>> {
        let rule_file = |(path, bytes): (PathBuf, Result<Vec<u8>, String>)| {
            let name = path.display().to_string();
            match (bytes, self.parsed.get(name.as_str())) {
                (Ok(bytes), Some(known)) if known.digest[..] == Sha256::digest(&bytes)[..] => {
                    known.clone()
                }
                (Ok(bytes), _) => Arc::new(RuleFile::parse(&name, &bytes, self.default_algorithm)),
                (Err(message), _) => Arc::new(unreadable(&name, message)),
            }
        };
        let rule_files: Vec<Arc<RuleFile>> = contents.0.into_iter().map(rule_file).collect();
        self.parsed = rule_files
            .iter()
            .map(|rule_file| (rule_file.name.clone(), rule_file.clone()))
            .collect();
        rule_files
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
            digest.update(Sha256::digest(
                bytes.as_deref().unwrap_or_else(|error| error.as_bytes()),
            ));
        }
        digest.finalize().into()
    }
}

/// It may be a mistyped URL, with a password before its `@`.
fn unreadable(name: &str, message: String) -> RuleFile {
    RuleFile::unreadable(name.rsplit('@').next().unwrap_or_default(), message)
}

pub(super) fn real_path(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

/// Hidden names are editors' scratch files and a ConfigMap's machinery.
fn is_hidden(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

pub(super) fn is_rule_file(path: &Path) -> bool {
    !is_hidden(path)
        && path
            .extension()
            .is_some_and(|end| end.eq_ignore_ascii_case("yaml") || end.eq_ignore_ascii_case("yml"))
}

/// The path itself, unless it is a folder.
pub fn list(path: &Path, takes_all: bool) -> io::Result<Vec<PathBuf>> {
    if !fs::metadata(path)?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?.path();
        if takes_all && !is_hidden(&entry) || is_rule_file(&entry) && !entry.is_dir() {
            files.extend(if entry.is_dir() {
                list(&entry, takes_all)?
            } else {
                vec![entry]
            });
        }
    }
    files.sort();
    Ok(files)
}

fn cannot_read(error: io::Error) -> String {
    format!("cannot read the rules: {error}")
}
