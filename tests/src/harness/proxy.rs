//! A TCP proxy that injects network faults.

use std::{future::pending, io, mem, net::Ipv4Addr, sync::Arc, time::Duration};

use memchr::memmem;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    task::JoinSet,
    time::sleep,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::wait_until;

const REQUEST_BUFFER_BYTES: usize = 64 << 10;
const REPLY_BUFFER_BYTES: usize = 16 << 10;

/// A proxy for a server on loopback. It can count, slow down, close and drop the traffic.
#[derive(Debug)]
pub struct Proxy {
    /// The port that clients connect to.
    pub port: u16,
    state: Arc<Mutex<ProxyState>>,
    _task: AbortOnDropHandle<()>,
}

/// A fault for one request. After it, the connection stays open but forwards nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProxyFault {
    /// The server never gets the request.
    LoseRequest,
    /// The server gets the request, but the client never gets the reply.
    LoseReply,
}

#[derive(Debug, Default)]
struct ProxyState {
    refuses_connections: bool,
    /// Closes the connections that were accepted since this token was last replaced.
    close: CancellationToken,
    /// Stops forwarding on the connections that were accepted since this token was last replaced.
    stop_forwarding: CancellationToken,
    pending_fault: Option<PendingFault>,
    bytes_per_second: Option<u32>,
    reply_bytes: usize,
}

#[derive(Debug)]
struct PendingFault {
    /// The fault hits the first request that contains this text.
    trigger: &'static str,
    fault: ProxyFault,
}

impl ProxyState {
    /// Removes and returns the pending fault, if `request` triggers it.
    fn take_fault(&mut self, request: &[u8]) -> Option<ProxyFault> {
        let PendingFault { trigger, fault } = *self.pending_fault.as_ref()?;
        memmem::find(request, trigger.as_bytes())?;
        self.pending_fault = None;
        Some(fault)
    }
}

impl Proxy {
    /// Starts a proxy that forwards to `server_port`.
    pub async fn start(server_port: u16) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new(Mutex::new(ProxyState::default()));
        let task = tokio::spawn(accept_connections(listener, server_port, state.clone()));
        Self { port, state, _task: AbortOnDropHandle::new(task) }
    }

    /// Returns the flag that makes a command reach Redis through this proxy.
    pub fn redis_flag(&self) -> String {
        format!("--redis redis://127.0.0.1:{}", self.port)
    }

    /// Returns the flag that makes a node follow its upstream through this proxy.
    pub fn upstream_flag(&self) -> String {
        format!("--upstream http://127.0.0.1:{}", self.port)
    }

    /// Closes every connection, and refuses new ones until the proxy is [restored](Self::restore).
    pub fn disconnect(&self) {
        let mut state = self.state.lock();
        state.refuses_connections = true;
        mem::take(&mut state.close).cancel();
    }

    /// Accepts connections again.
    pub fn restore(&self) {
        self.state.lock().refuses_connections = false;
    }

    /// Keeps the current connections open but forwards nothing more on them, as a firewall may.
    /// New connections work.
    pub fn stop_forwarding(&self) {
        mem::take(&mut self.state.lock().stop_forwarding).cancel();
    }

    /// Limits how fast the server can send on each connection.
    pub fn throttle(&self, bytes_per_second: u32) {
        self.state.lock().bytes_per_second = Some(bytes_per_second);
    }

    /// Injects `fault` into the next request that contains `trigger`.
    pub fn inject_fault(&self, trigger: &'static str, fault: ProxyFault) {
        self.state.lock().pending_fault = Some(PendingFault { trigger, fault });
    }

    /// Waits until a request has triggered the injected fault.
    pub async fn wait_for_fault(&self) {
        wait_until("the fault is triggered", async || self.state.lock().pending_fault.is_none())
            .await;
    }

    /// Returns how many bytes the server has sent since the last call.
    pub fn take_reply_bytes(&self) -> usize {
        mem::take(&mut self.state.lock().reply_bytes)
    }
}

async fn accept_connections(
    listener: TcpListener,
    server_port: u16,
    state: Arc<Mutex<ProxyState>>,
) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        // The tokens are taken under the same lock as the check. Otherwise a connection that is
        // accepted just before a disconnect could get the next token, and stay open.
        let locked = state.lock();
        if !locked.refuses_connections {
            let connection = Connection {
                state: state.clone(),
                close: locked.close.clone(),
                stop_forwarding: locked.stop_forwarding.child_token(),
            };
            connections.spawn(connection.run(client, server_port));
        }
    }
}

/// One client's connection through the proxy.
struct Connection {
    state: Arc<Mutex<ProxyState>>,
    close: CancellationToken,
    stop_forwarding: CancellationToken,
}

impl Connection {
    async fn run(self, mut client: TcpStream, server_port: u16) -> io::Result<()> {
        let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port)).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (from_client, to_client) = client.split();
        let (from_server, to_server) = server.split();
        tokio::select! {
            biased;
            () = self.close.cancelled() => return Ok(()),
            () = self.stop_forwarding.cancelled() => {}
            result = self.forward_requests(from_client, to_server) => return result,
            result = self.forward_replies(from_server, to_client) => return result,
        }
        // Both sockets stay open, so that neither side can tell that nothing is forwarded.
        self.close.cancelled().await;
        Ok(())
    }

    async fn forward_requests(
        &self,
        mut client: ReadHalf<'_>,
        mut server: WriteHalf<'_>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; REQUEST_BUFFER_BYTES];
        while let size @ 1.. = client.read(&mut buffer).await? {
            let request = &buffer[..size];
            let fault = self.state.lock().take_fault(request);
            if fault != Some(ProxyFault::LoseRequest) {
                server.write_all(request).await?;
            }
            if fault.is_some() {
                self.stop_forwarding.cancel();
                // Returning would close the connection.
                pending::<()>().await;
            }
        }
        Ok(())
    }

    async fn forward_replies(
        &self,
        mut server: ReadHalf<'_>,
        mut client: WriteHalf<'_>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; REPLY_BUFFER_BYTES];
        while let size @ 1.. = server.read(&mut buffer).await? {
            self.state.lock().reply_bytes += size;
            let bytes_per_second = self.state.lock().bytes_per_second;
            if let Some(bytes_per_second) = bytes_per_second {
                sleep(Duration::from_secs(size as u64) / bytes_per_second).await;
            }
            client.write_all(&buffer[..size]).await?;
        }
        Ok(())
    }
}
