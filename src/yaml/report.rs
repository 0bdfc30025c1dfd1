//! Gathers what is wrong with one file, and what is merely worth a note.

use std::cell::RefCell;
use std::sync::Arc;

use super::{Field, Location, OneOrMore, Problem};
use crate::finding::{Finding, Id};

pub struct Report {
    pub file: Arc<str>,
    pub problems: RefCell<Vec<Problem>>,
    pub notes: RefCell<Vec<Finding>>,
}

impl Report {
    pub fn new(file: &str) -> Self {
        Self {
            file: file.into(),
            problems: RefCell::default(),
            notes: RefCell::default(),
        }
    }

    pub fn location(&self, line: u32) -> Location {
        Location {
            file: self.file.clone(),
            line,
        }
    }

    pub fn refuse(&self, line: u32, message: impl Into<String>) {
        self.problems.borrow_mut().push(Problem {
            location: self.location(line),
            message: message.into(),
        });
    }

    /// Refuses, for a caller that then has nothing to return.
    pub fn none<T>(&self, line: u32, message: impl Into<String>) -> Option<T> {
        self.refuse(line, message);
        None
    }

    pub fn note(&self, id: Id, line: u32, message: impl Into<String>) {
        self.notes
            .borrow_mut()
            .push(id.note(self.location(line), message));
    }

    /// The value of a field that its `holder` must have.
    pub fn need<'f, T>(&self, field: &'f Field<T>, holder: &str, name: &str) -> Option<&'f T> {
        if !field.is_given() {
            self.refuse(field.line, format!("this {holder} is missing `{name}`"));
        }
        field.value.as_ref()
    }

    pub fn parse_each<'t, T>(
        &self,
        texts: &Field<OneOrMore<&'t str>>,
        parse: impl Fn(&'t str) -> Result<T, String>,
    ) -> Vec<T> {
        let texts = texts.value.iter().flat_map(|texts| &texts.0);
        let parse = |text: &Field<&'t str>| match parse(text.value?) {
            Ok(value) => Some(value),
            Err(message) => self.none(text.line, message),
        };
        texts.filter_map(parse).collect()
    }
}
