//! An HTTP port that another Weir may still hold: the old process of a hot restart, or one in this
//! process whose listener is draining. Limits matter more than pages, so the start does not fail.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::cli::serve::{Site, bind};
use crate::net::{Address, Listener};
use crate::server::serve_http;

const RETRY: Duration = Duration::from_millis(100);
/// An older Weir in this process lets go sooner.
const QUIET_TRIES: u64 = 5;

/// Oldest first. Of those for one address, the newest serves it.
static CLAIMS: LazyLock<watch::Sender<Vec<(u64, Address)>>> = LazyLock::new(Default::default);

struct Claim {
    id: u64,
    address: Address,
}

impl Claim {
    fn new(address: Address) -> Self {
        let id = rand::random();
        CLAIMS.send_modify(|claims| claims.push((id, address.clone())));
        Self { id, address }
    }

    async fn until_newest_is(&self, wanted: bool) {
        let is_as_wanted = |claims: &Vec<(u64, Address)>| {
            let newest = claims.iter().rfind(|(_, address)| *address == self.address);
            newest.is_some_and(|(id, _)| *id == self.id) == wanted
        };
        let _ = CLAIMS.subscribe().wait_for(is_as_wanted).await;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMS.send_modify(|claims| claims.retain(|(id, _)| *id != self.id));
    }
}

/// Never returns.
pub async fn keep_serving(site: Site, max_connections: usize) {
    let claim = Claim::new(site.address.clone());
    loop {
        claim.until_newest_is(true).await;
        let draining = CancellationToken::new();
        let _close_connections = draining.clone().drop_guard();
        let serve = async {
            let listener = keep_binding(&site, max_connections).await;
            tracing::info!(port = site.name, address = %listener.address(), "serving");
            serve_http(listener, site.router.clone(), draining).await;
        };
        tokio::select! {
            () = serve => {}
            () = claim.until_newest_is(false) => {
                tracing::info!(port = site.name, "a Weir with other settings, in this process, takes over the port");
            }
        }
    }
}

async fn keep_binding(site: &Site, max_connections: usize) -> Listener {
    let mut tries = 0;
    loop {
        match bind(&site.address, max_connections) {
            Ok(listener) => return listener,
            Err(error) if tries == QUIET_TRIES => {
                tracing::warn!(
                    "{error:#}. Limits apply, and the {} port opens once it is free",
                    site.name
                );
            }
            Err(_) => {}
        }
        tries += 1;
        sleep(RETRY).await;
    }
}
