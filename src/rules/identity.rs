use smallvec::SmallVec;

/// Who is calling. Its texts stand in it, since among many API keys each pointer is a cache miss.
#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    /// The account, the plan and the key's id.
    texts: SmallVec<[u8; 40]>,
    account_end: u32,
    plan_end: u32,
    has_plan: bool,
    has_key: bool,
}

impl Identity {
    pub fn new(account: &[u8], plan: Option<&[u8]>, key_id: Option<&[u8]>) -> Self {
        let mut texts = SmallVec::from_slice(account);
        texts.extend_from_slice(plan.unwrap_or_default());
        let plan_end = texts.len() as u32;
        texts.extend_from_slice(key_id.unwrap_or_default());
        Self {
            texts,
            account_end: account.len() as u32,
            plan_end,
            has_plan: plan.is_some(),
            has_key: key_id.is_some(),
        }
    }

    pub fn account(&self) -> &[u8] {
        &self.texts[..self.account_end as usize]
    }

    pub fn plan(&self) -> Option<&[u8]> {
        self.has_plan
            .then(|| &self.texts[self.account_end as usize..self.plan_end as usize])
    }

    pub fn key_id(&self) -> Option<&[u8]> {
        self.has_key.then(|| &self.texts[self.plan_end as usize..])
    }
}
