//! Reads rule files and folders.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::RulePath;
use crate::rules::{Defaults, RuleFile};
use crate::yaml;

pub struct Files {
    pub(super) paths: Vec<RulePath>,
    defaults: Defaults,
    /// The last rule files, so that a change to one file parses one file.
    parsed: HashMap<Arc<str>, Arc<RuleFile>>,
}

/// What the paths held at one moment.
#[derive(PartialEq)]
pub(super) struct Contents(Vec<(PathBuf, Result<Vec<u8>, String>)>);

impl Files {
    pub fn new(paths: Vec<RulePath>, defaults: Defaults) -> Self {
        Self {
            paths,
            defaults,
            parsed: HashMap::new(),
        }
    }

    /// For commands, which look inside Kubernetes manifests too. A path that cannot be read gives
    /// a rule file that says so.
    pub fn load_with_manifests(&self) -> Vec<RuleFile> {
        let find = |(path, bytes): (PathBuf, Result<Vec<u8>, String>)| {
            let name = path.display().to_string();
            match bytes {
                Ok(bytes) => RuleFile::find_all(&name, &bytes, self.defaults),
                Err(message) => vec![unreadable(&name, message)],
            }
        };
        self.read().0.into_iter().flat_map(find).collect()
    }

    /// There is no file at all, as opposed to a wrong one.
    pub fn are_absent(&self) -> bool {
        self.paths.iter().all(|path| match path.list() {
            Ok(files) => files.is_empty(),
            Err(_) => !path.path.exists(),
        })
    }

    /// Every folder is there, and has no file.
    pub fn are_empty(&self) -> bool {
        self.paths
            .iter()
            .all(|path| path.list().is_ok_and(|files| files.is_empty()))
    }

    pub(super) fn read(&self) -> Contents {
        let (mut contents, mut seen) = (Vec::new(), HashSet::new());
        let mut empty_folders = Vec::new();
        for rule_path @ RulePath { path, .. } in &self.paths {
            match rule_path.list() {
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
                (Ok(bytes), _) => Arc::new(RuleFile::parse(&name, &bytes, self.defaults)),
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

fn cannot_read(error: io::Error) -> String {
    format!("cannot read the rules: {error}")
}
