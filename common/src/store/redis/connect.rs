//! Opening connections to a single Redis, to the master that Sentinel names, or to a Cluster.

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

/// How long one host may take to accept a connection.
const CONNECT: Duration = Duration::from_secs(2);

/// A connection for commands. Clones share it.
#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl RedisUrl {
    /// The master's address as the quickest Sentinel gives it; `None` without Sentinel.
    pub(super) async fn master(&self) -> RedisResult<Option<Address>> {
        let Topology::Sentinel { master, login } = &self.topology else { return Ok(None) };
        let ask = async |sentinel| {
            let mut connection = open(&self.client(sentinel, login, 0)?).await?;
            let mut question = cmd("SENTINEL");
            question.arg("GET-MASTER-ADDR-BY-NAME").arg(master);
            let address: Option<Address> = question.query_async(&mut connection).await?;
            address.ok_or(RedisError::from((ErrorKind::Client, "Sentinel knows no such master")))
        };
        let (address, _) = select_ok(self.hosts.iter().map(|host| Box::pin(ask(host)))).await?;
        Ok(Some(address))
    }

    /// Connects for commands: to `master` if there is one, or else to the URL's hosts.
    pub(super) async fn connect(&self, master: Option<&Address>) -> RedisResult<Connection> {
        if self.topology != Topology::Cluster {
            let client =
                self.client(master.unwrap_or(&self.hosts[0]), &self.login, self.database())?;
            return open(&client).await.map(Connection::Single);
        }
        // Few retries: the link has its own deadline, and starts afresh from the URL after it.
        let mut builder =
            ClusterClientBuilder::new(self.hosts.iter().map(|host| self.address(host)))
                .connection_timeout(CONNECT)
                .retries(5)
                .min_retry_wait(10)
                .max_retry_wait(300)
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
        builder.build()?.get_async_connection().await.map(Connection::Cluster)
    }

    /// Connects for notices. Any member of a Cluster gets them all, so the quickest one serves.
    pub(super) async fn connect_pubsub(&self, master: Option<&Address>) -> RedisResult<PubSub> {
        let hosts = master.map_or(&self.hosts[..], std::slice::from_ref);
        let connect = async |host| self.client(host, &self.login, 0)?.get_async_pubsub().await;
        Ok(select_ok(hosts.iter().map(|host| Box::pin(connect(host)))).await?.0)
    }

    fn client(&self, address: &Address, login: &Login, database: i64) -> RedisResult<Client> {
        // CLIENT SETINFO would need a wider ACL.
        let mut settings = RedisConnectionInfo::default().set_db(database).set_skip_set_lib_name();
        if let Some(user) = &login.user {
            settings = settings.set_username(user);
        }
        if let Some(password) = &login.password {
            settings = settings.set_password(password);
        }
        let info = self.address(address).into_connection_info()?;
        let info = info.set_redis_settings(settings).set_tcp_settings(tcp_settings());
        match self.certificates()? {
            Some(certificates) => Client::build_with_tls(info, certificates),
            None => Client::open(info),
        }
    }

    fn address(&self, (host, port): &Address) -> ConnectionAddr {
        let (host, port) = (host.clone(), *port);
        if self.tls {
            crate::net::http::init_tls();
            ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None }
        } else {
            ConnectionAddr::Tcp(host, port)
        }
    }

    /// Read for every connection, so that a renewed file takes effect without a restart.
    fn certificates(&self) -> RedisResult<Option<TlsCertificates>> {
        let Some(path) = &self.ca else { return Ok(None) };
        let unreadable =
            |error| (ErrorKind::Client, "cannot read `ca`", format!("{}: {error}", path.display()));
        let root_cert = Some(std::fs::read(path).map_err(unreadable)?);
        Ok(Some(TlsCertificates { client_tls: None, root_cert }))
    }
}

async fn open(client: &Client) -> RedisResult<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(CONNECT))
        .set_response_timeout(None);
    client.get_multiplexed_async_connection_with_config(&config).await
}

fn tcp_settings() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

impl Connection {
    /// Where each master of a Cluster is, or `None` for the one server that is no Cluster.
    pub(super) async fn masters(self) -> RedisResult<Vec<Option<Address>>> {
        let Self::Cluster(mut cluster) = self else { return Ok(vec![None]) };
        let answers: HashMap<String, Value> =
            cmd("INFO").arg("server").query_async(&mut cluster).await?;
        let address = |name: &String| {
            let (host, port) = name.rsplit_once(':')?;
            Some((host.into(), port.parse().ok()?))
        };
        Ok(answers.keys().map(address).collect())
    }

    /// Runs a command on one of the [`masters`](Self::masters).
    pub(super) async fn query_at<T: FromRedisValue>(
        mut self,
        master: Option<Address>,
        command: Cmd,
    ) -> RedisResult<T> {
        let (Self::Cluster(cluster), Some((host, port))) = (&mut self, master) else {
            return command.query_async(&mut self).await;
        };
        let routing = RoutingInfo::SingleNode(SingleNodeRoutingInfo::ByAddress { host, port });
        Ok(redis::from_redis_value(
            cluster.route_command(command, routing).await?.extract_error()?,
        )?)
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
