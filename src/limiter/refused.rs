use crate::model::Descriptor;

/// Why an operator's request was not carried out.
#[derive(Debug, thiserror::Error)]
pub enum Refused {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Unavailable(String),
}

impl Refused {
    pub(super) fn by_redis(error: anyhow::Error) -> Self {
        Self::Unavailable(format!("Redis did not answer: {error:#}"))
    }

    /// A counter's key takes the value itself.
    pub(super) fn if_fingerprinted(descriptor: &Descriptor) -> Result<(), Self> {
        match descriptor
            .entries
            .iter()
            .find_map(|entry| fingerprint(&entry.value))
        {
            Some(shown) => Err(Self::Invalid(format!(
                "{shown} is a fingerprint, and this takes the value itself. `top`, `block`, `override` and `lift` take either"
            ))),
            None => Ok(()),
        }
    }
}

/// The value, if it is written as logs and pages show a hidden one.
pub(super) fn fingerprint(value: &[u8]) -> Option<&str> {
    let digits = value
        .strip_prefix(b"#")
        .filter(|digits| digits.len() == 12)?;
    str::from_utf8(value)
        .ok()
        .filter(|_| digits.iter().all(u8::is_ascii_hexdigit))
}
