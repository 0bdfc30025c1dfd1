//! The routes' configs, by id. Envoy hands a filter whatever a module has made for its route, even
//! if that was another module, so what it holds is never taken for a pointer.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use arc_swap::ArcSwap;

use crate::config::RouteConfig;

/// Readers take no lock, so a change copies its shard.
const SHARDS: usize = 256;
/// No address in user space has this bit.
const NOT_AN_ADDRESS: usize = 1 << (usize::BITS - 1);

type Shard = ArcSwap<BTreeMap<RouteId, Arc<RouteConfig>>>;

/// To Envoy it is a pointer, and 0 is null.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RouteId(usize);

impl RouteId {
    pub fn register(config: RouteConfig) -> Self {
        // Random, since a copy of this module may be making ids too.
        let id = Self(rand::random::<u64>() as usize | NOT_AN_ADDRESS);
        let config = Arc::new(config);
        id.change_shard(|configs| drop(configs.insert(id, config.clone())));
        id
    }

    pub fn forget(self) {
        self.change_shard(|configs| drop(configs.remove(&self)));
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn config(self) -> Option<Arc<RouteConfig>> {
        self.shard().load().get(&self).cloned()
    }

    fn shard(self) -> &'static Shard {
        static ALL: LazyLock<[Shard; SHARDS]> =
            LazyLock::new(|| std::array::from_fn(|_| Shard::default()));
        &ALL[self.0 % SHARDS]
    }

    fn change_shard(self, change: impl Fn(&mut BTreeMap<Self, Arc<RouteConfig>>)) {
        self.shard().rcu(|configs| {
            let mut configs = BTreeMap::clone(configs);
            change(&mut configs);
            configs
        });
    }
}
