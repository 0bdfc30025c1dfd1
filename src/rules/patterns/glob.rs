use memchr::memmem;

#[derive(Debug)]
pub(super) struct Glob {
    /// The texts before, between and after the stars.
    parts: Box<[Box<[u8]>]>,
}

impl Glob {
    pub fn new(text: &[u8]) -> Self {
        let parts = text.split(|byte| *byte == b'*').map(Box::from).collect();
        Self { parts }
    }

    /// Texts that every match holds.
    pub fn literals(&self) -> Vec<Vec<u8>> {
        self.parts.iter().map(|part| part.to_vec()).collect()
    }

    pub fn matches(&self, value: &[u8]) -> bool {
        let [first, middle @ .., last] = &self.parts[..] else {
            return *value == *self.parts[0];
        };
        let between = value
            .strip_prefix(&**first)
            .and_then(|rest| rest.strip_suffix(&**last));
        let Some(mut rest) = between else {
            return false;
        };
        // The earliest place for each part leaves the most room for the others.
        for part in middle {
            match memmem::find(rest, part) {
                Some(start) => rest = &rest[start + part.len()..],
                None => return false,
            }
        }
        true
    }
}
