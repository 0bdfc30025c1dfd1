//! envoyproxy/ratelimit's variables for Redis.

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::Url;

use super::env::Env;
use crate::cli::serve::ServeOptions;
use crate::counters::redis::RedisUrl;

pub fn translate(env: &mut Env, ServeOptions { store, compat, .. }: &mut ServeOptions) {
    match env.text("BACKEND_TYPE", "redis").to_lowercase().as_str() {
        "redis" => {}
        "memcache" => env.refuse(
            "BACKEND_TYPE",
            "Weir counts in Redis or Valkey, and does not support memcached",
        ),
        other => env.refuse(
            "BACKEND_TYPE",
            format!("{other:?} is no backend: write redis"),
        ),
    }
    let main = Server::read(env, "REDIS", "/var/run/nutcracker/ratelimit.sock");
    let mut uses_tls = main.uses_tls;
    (store.redis, store.sentinel_auth) = (Some(main.url), main.sentinel_auth);
    // To a cluster, `{}` says that the key has no hash tag.
    store.redis_prefix = env
        .get("CACHE_KEY_PREFIX")
        .map(|prefix| prefix.replace("{}", "{_}"));
    if env.flag("REDIS_PERSECOND") {
        let default = "/var/run/nutcracker/ratelimitpersecond.sock";
        let server = Server::read(env, "REDIS_PERSECOND", default);
        compat.per_second_redis = server
            .url
            .parse()
            .ok()
            .map(|url| (url, server.sentinel_auth));
        uses_tls |= server.uses_tls;
    }
    if uses_tls {
        (store.redis_cert, store.redis_key) =
            env.identity("REDIS_TLS_CLIENT_CERT", "REDIS_TLS_CLIENT_KEY");
        store.redis_ca = env.path("REDIS_TLS_CACERT");
        if env.flag("REDIS_TLS_SKIP_HOSTNAME_VERIFICATION") {
            let reason = "Weir always verifies the server: set REDIS_TLS_CACERT, and use a name that the certificate has";
            env.refuse("REDIS_TLS_SKIP_HOSTNAME_VERIFICATION", reason);
        }
    }
}

/// One Redis, as Weir's flags would give it.
struct Server {
    url: String,
    sentinel_auth: Option<String>,
    uses_tls: bool,
}

#[derive(Clone, Copy)]
enum Kind {
    Single,
    Cluster,
    Sentinel,
}

impl Server {
    fn read(env: &mut Env, prefix: &str, default: &str) -> Self {
        let name = |rest: &str| format!("{prefix}_{rest}");
        let kinds = [
            ("single", Kind::Single),
            ("cluster", Kind::Cluster),
            ("sentinel", Kind::Sentinel),
        ];
        let (kind, list) = (
            env.choice(&name("TYPE"), &kinds),
            env.text(&name("URL"), default),
        );
        let (master, locations) = match kind {
            Kind::Single => (None, vec![list.as_str()]),
            Kind::Cluster => (None, list.split(',').collect()),
            Kind::Sentinel => (list.split(',').next(), list.split(',').skip(1).collect()),
        };
        let locations = locations
            .into_iter()
            .map(str::trim)
            .filter(|text| !text.is_empty());
        let nodes = locations.map(Node::parse).collect::<Result<Vec<_>, _>>();
        let mut server = Self {
            url: String::new(),
            sentinel_auth: env.get(&name("SENTINEL_AUTH")),
            uses_tls: env.flag(&name("TLS")),
        };
        let login = Login::parse(&env.text(&name("AUTH"), ""));
        let outcome = nodes.and_then(|nodes| server.locate(master, &nodes, login));
        env.checked(&name("URL"), outcome);
        server
    }

    fn locate(
        &mut self,
        master: Option<&str>,
        nodes: &[Node],
        login: Login,
    ) -> Result<(), &'static str> {
        let first = nodes
            .first()
            .ok_or("it names no server: for Sentinel, write MASTER,HOST:PORT,HOST:PORT")?;
        self.uses_tls |= first.uses_tls;
        let scheme = if self.uses_tls { "rediss" } else { "redis" };
        let hosts: Vec<_> = nodes.iter().map(|node| node.address.as_str()).collect();
        let (hosts, database) = (hosts.join(","), &first.database);
        self.url = match master {
            Some(master) => {
                // What stands in a Sentinel's URL is for that Sentinel.
                self.sentinel_auth = self.sentinel_auth.take().or(first.login.as_auth());
                format!(
                    "{scheme}+sentinel://{}{hosts}/{}",
                    login.in_url(),
                    master.trim()
                )
            }
            // The socket type defaults to unix, and manifests that give host:port do not all change it.
            None if hosts.starts_with('/') || !hosts.contains(':') => {
                let path = std::path::absolute(hosts).map_err(|_| "it is no path")?;
                format!("redis+unix://{}?{}", path.display(), login.in_query())
            }
            None => format!(
                "{scheme}://{}{hosts}/{database}",
                login.or(&first.login).in_url()
            ),
        };
        self.url.parse::<RedisUrl>().map(drop)
    }
}

/// `host:port`, a socket's path, or `redis://[user:password@]host:port[/db][?db=…&username=…&password=…]`.
#[derive(Default)]
struct Node {
    address: String,
    login: Login,
    database: String,
    uses_tls: bool,
}

impl Node {
    fn parse(text: &str) -> Result<Self, &'static str> {
        if !text.contains("://") {
            let host = if text.starts_with(':') {
                "localhost"
            } else {
                ""
            };
            return Ok(Self {
                address: format!("{host}{text}"),
                ..Self::default()
            });
        }
        let url = Url::parse(text)
            .map_err(|_| "it is no URL: in a password, write / as %2F, ? as %3F and # as %23")?;
        let part = |written: &str, option: &str| match written {
            "" => url
                .query_pairs()
                .find(|(name, _)| name == option)
                .unwrap_or_default()
                .1
                .into_owned(),
            written => percent_decode_str(written).decode_utf8_lossy().into_owned(),
        };
        let host = url.host_str().unwrap_or("localhost");
        Ok(Self {
            address: format!("{host}:{}", url.port().unwrap_or(6379)),
            login: Login {
                user: part(url.username(), "username"),
                password: part(url.password().unwrap_or_default(), "password"),
            },
            database: part(url.path().trim_start_matches('/'), "db"),
            uses_tls: url.scheme() == "rediss",
        })
    }
}

/// A part that is not given is empty.
#[derive(Default)]
struct Login {
    user: String,
    password: String,
}

impl Login {
    /// `password` or `user:password`.
    fn parse(auth: &str) -> Self {
        let (user, password) = auth.split_once(':').unwrap_or(("", auth));
        Self {
            user: user.into(),
            password: password.into(),
        }
    }

    fn or(self, other: &Self) -> Self {
        let either = |own: String, other: &String| if own.is_empty() { other.clone() } else { own };
        Self {
            user: either(self.user, &other.user),
            password: either(self.password, &other.password),
        }
    }

    fn as_auth(&self) -> Option<String> {
        (!self.password.is_empty()).then(|| format!("{}:{}", self.user, self.password))
    }

    fn encoded(&self) -> [String; 2] {
        [&self.user, &self.password]
            .map(|text| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string())
    }

    fn in_url(&self) -> String {
        let [user, password] = self.encoded();
        if password.is_empty() {
            String::new()
        } else {
            format!("{user}:{password}@")
        }
    }

    fn in_query(&self) -> String {
        let parts = ["user", "pass"].into_iter().zip(self.encoded());
        let given = parts.filter(|(_, value)| !value.is_empty());
        given
            .map(|(name, value)| format!("{name}={value}"))
            .collect::<Vec<_>>()
            .join("&")
    }
}
