//! Opens connections to a single Redis, to the master that Sentinel names, or to a Cluster.

use std::{collections::HashMap, time::Duration};

use futures_util::future::select_ok;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ErrorKind, FromRedisValue,
    IntoConnectionInfo, Pipeline, RedisConnectionInfo, RedisError, RedisFuture, RedisResult,
    TlsCertificates, TlsMode, Value,
    aio::{ConnectionLike, MultiplexedConnection, PubSub},
    cluster::ClusterClientBuilder,
    cluster_async::ClusterConnection,
    cluster_routing::{RoutingInfo, SingleNodeRoutingInfo},
    cmd,
    io::tcp::TcpSettings,
};

use super::url::{Address, Login, RedisUrl, Topology};
use crate::net::http::init_tls;

/// How long one host may take to accept a connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How many times the Cluster client retries a command. A few are enough, because `RedisClient` has
/// its own timeout, after which it connects again to the hosts in the URL.
const CLUSTER_RETRIES: u32 = 5;
const CLUSTER_MIN_RETRY_MILLIS: u64 = 10;
const CLUSTER_MAX_RETRY_MILLIS: u64 = 300;

/// A connection for commands. Clones share it.
#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl RedisUrl {
    /// Asks all Sentinels for the master's address, and returns the first answer.
    ///
    /// Returns `None` if the URL does not use Sentinel.
    pub(super) async fn find_master(&self) -> RedisResult<Option<Address>> {
        let Topology::Sentinel { master, login } = &self.topology else { return Ok(None) };
        let ask = async |sentinel| {
            let mut connection = connect_single(&self.client(sentinel, login, 0)?).await?;
            let mut command = cmd("SENTINEL");
            command.arg("GET-MASTER-ADDR-BY-NAME").arg(master);
            let address: Option<Address> = command.query_async(&mut connection).await?;
            address.ok_or(RedisError::from((ErrorKind::Client, "Sentinel knows no such master")))
        };
        let requests = self.hosts.iter().map(|host| Box::pin(ask(host)));
        let (address, _) = select_ok(requests).await?;
        Ok(Some(address))
    }

    /// Opens a connection for commands, to `master` if there is one, or else to the URL's hosts.
    pub(super) async fn connect(&self, master: Option<&Address>) -> RedisResult<Connection> {
        if self.topology == Topology::Cluster {
            return self.connect_cluster().await.map(Connection::Cluster);
        }
        let address = master.unwrap_or(&self.hosts[0]);
        let client = self.client(address, &self.login, self.database())?;
        connect_single(&client).await.map(Connection::Single)
    }

    async fn connect_cluster(&self) -> RedisResult<ClusterConnection> {
        let mut builder =
            ClusterClientBuilder::new(self.hosts.iter().map(|host| self.connection_address(host)))
                .connection_timeout(CONNECT_TIMEOUT)
                .retries(CLUSTER_RETRIES)
                .min_retry_wait(CLUSTER_MIN_RETRY_MILLIS)
                .max_retry_wait(CLUSTER_MAX_RETRY_MILLIS)
                .tcp_settings(tcp_settings());
        if let Some(user) = &self.login.user {
            builder = builder.username(user);
        }
        if let Some(password) = &self.login.password {
            builder = builder.password(password);
        }
        if let Some(certificates) = self.certificates()? {
            builder = builder.tls(TlsMode::Secure).certs(certificates);
        }
        builder.build()?.get_async_connection().await
    }

    /// Opens a connection for notices.
    ///
    /// Every member of a Cluster receives all notices, so the first one that answers is used.
    pub(super) async fn connect_pubsub(&self, master: Option<&Address>) -> RedisResult<PubSub> {
        let hosts = master.map_or(&self.hosts[..], std::slice::from_ref);
        let connect = async |host| self.client(host, &self.login, 0)?.get_async_pubsub().await;
        let attempts = hosts.iter().map(|host| Box::pin(connect(host)));
        let (pubsub, _) = select_ok(attempts).await?;
        Ok(pubsub)
    }

    fn client(&self, address: &Address, login: &Login, database: i64) -> RedisResult<Client> {
        // The library's name is not sent, because the ACL would have to allow `CLIENT SETINFO`.
        let mut settings = RedisConnectionInfo::default().set_db(database).set_skip_set_lib_name();
        if let Some(user) = &login.user {
            settings = settings.set_username(user);
        }
        if let Some(password) = &login.password {
            settings = settings.set_password(password);
        }
        let info = self.connection_address(address).into_connection_info()?;
        let info = info.set_redis_settings(settings).set_tcp_settings(tcp_settings());
        match self.certificates()? {
            Some(certificates) => Client::build_with_tls(info, certificates),
            None => Client::open(info),
        }
    }

    fn connection_address(&self, (host, port): &Address) -> ConnectionAddr {
        let host = host.clone();
        let port = *port;
        if self.tls {
            init_tls();
            ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None }
        } else {
            ConnectionAddr::Tcp(host, port)
        }
    }

    /// Reads the `ca` file, if there is one.
    ///
    /// It is read for every connection, so that a renewed file takes effect without a restart.
    fn certificates(&self) -> RedisResult<Option<TlsCertificates>> {
        let Some(path) = &self.ca else { return Ok(None) };
        let unreadable =
            |error| (ErrorKind::Client, "cannot read `ca`", format!("{}: {error}", path.display()));
        let root_cert = Some(std::fs::read(path).map_err(unreadable)?);
        Ok(Some(TlsCertificates { client_tls: None, root_cert }))
    }
}

async fn connect_single(client: &Client) -> RedisResult<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(CONNECT_TIMEOUT))
        .set_response_timeout(None);
    client.get_multiplexed_async_connection_with_config(&config).await
}

fn tcp_settings() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

impl Connection {
    /// Returns the address of each master of a Cluster. For a single server it returns one `None`.
    pub(super) async fn masters(self) -> RedisResult<Vec<Option<Address>>> {
        let Self::Cluster(mut cluster) = self else { return Ok(vec![None]) };
        let info_by_address: HashMap<String, Value> =
            cmd("INFO").arg("server").query_async(&mut cluster).await?;
        let parse_address = |name: &String| {
            let (host, port) = name.rsplit_once(':')?;
            Some((host.into(), port.parse().ok()?))
        };
        Ok(info_by_address.keys().map(parse_address).collect())
    }

    /// Runs a command on one of the [`masters`](Self::masters).
    pub(super) async fn query_at<T: FromRedisValue>(
        mut self,
        master: Option<Address>,
        command: Cmd,
    ) -> RedisResult<T> {
        if let Self::Cluster(cluster) = &mut self
            && let Some((host, port)) = master
        {
            let routing = RoutingInfo::SingleNode(SingleNodeRoutingInfo::ByAddress { host, port });
            let reply = cluster.route_command(command, routing).await?.extract_error()?;
            return Ok(redis::from_redis_value(reply)?);
        }
        command.query_async(&mut self).await
    }
}

impl ConnectionLike for Connection {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        match self {
            Self::Single(connection) => connection.req_packed_command(command),
            Self::Cluster(connection) => connection.req_packed_command(command),
        }
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        match self {
            Self::Single(connection) => connection.req_packed_commands(pipeline, offset, count),
            Self::Cluster(connection) => connection.req_packed_commands(pipeline, offset, count),
        }
    }

    fn get_db(&self) -> i64 {
        match self {
            Self::Single(connection) => connection.get_db(),
            Self::Cluster(connection) => connection.get_db(),
        }
    }
}
