use std::{future::pending, io, net::Ipv4Addr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::sleep,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::until;

/// A link to a server on loopback, which can be measured, slowed, cut and silenced.
#[derive(Debug)]
pub struct Proxy {
    /// Where clients connect.
    pub port: u16,
    state: Arc<Mutex<State>>,
    _task: AbortOnDropHandle<()>,
}

/// What happens to the request that springs a trap.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProxyFault {
    /// It never arrives, and its connection goes silent.
    Swallow,
    /// It arrives, and then its connection goes silent.
    LoseReply,
}

#[derive(Debug, Default)]
struct State {
    refusing: bool,
    /// These two belong to the connections made since they last fired.
    closed: CancellationToken,
    silenced: CancellationToken,
    trap: Option<(&'static str, ProxyFault)>,
    bytes_per_second: Option<u32>,
    pulled: usize,
}

impl Proxy {
    /// Forwards to the port `upstream`.
    pub async fn to(upstream: u16) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let (port, state) = (listener.local_addr().unwrap().port(), Arc::<Mutex<State>>::default());
        let shared = state.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                if !shared.lock().refusing {
                    connections.spawn(relay(client, upstream, shared.clone()));
                }
            }
        });
        Self { port, state, _task: AbortOnDropHandle::new(task) }
    }

    /// The flag that makes a command use this link.
    pub fn flag(&self) -> String {
        format!("--redis redis://127.0.0.1:{}", self.port)
    }

    /// Closes every connection, and new ones too until it is [mended](Self::mend).
    pub fn cut(&self) {
        let mut state = self.state.lock();
        state.refusing = true;
        std::mem::take(&mut state.closed).cancel();
    }

    /// Accepts connections again.
    pub fn mend(&self) {
        self.state.lock().refusing = false;
    }

    /// Keeps today's connections open but carries nothing more on them, as a firewall may.
    pub fn silence(&self) {
        std::mem::take(&mut self.state.lock().silenced).cancel();
    }

    /// Limits what the server can send on each connection.
    pub fn throttle(&self, bytes_per_second: u32) {
        self.state.lock().bytes_per_second = Some(bytes_per_second);
    }

    /// Sets a trap for the next request that holds `text`.
    pub fn trap(&self, text: &'static str, trap: ProxyFault) {
        self.state.lock().trap = Some((text, trap));
    }

    /// Waits until the trap has sprung.
    pub async fn sprung(&self) {
        until("the trap springs", async || self.state.lock().trap.is_none()).await;
    }

    /// The bytes that the server has sent since this was last called.
    pub fn pulled(&self) -> usize {
        std::mem::take(&mut self.state.lock().pulled)
    }
}

async fn relay(mut client: TcpStream, upstream: u16, state: Arc<Mutex<State>>) -> io::Result<()> {
    let (closed, silenced) = {
        let state = state.lock();
        (state.closed.clone(), state.silenced.child_token())
    };
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, upstream)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());

    let requests = async {
        let mut buffer = vec![0; 64 << 10];
        while let size @ 1.. = from_client.read(&mut buffer).await? {
            let springs = |(text, _): &mut (&str, _)| {
                memchr::memmem::find(&buffer[..size], text.as_bytes()).is_some()
            };
            let trap = state.lock().trap.take_if(springs).map(|(_, trap)| trap);
            if trap != Some(ProxyFault::Swallow) {
                to_server.write_all(&buffer[..size]).await?;
            }
            if trap.is_some() {
                silenced.cancel();
                pending::<()>().await;
            }
        }
        Ok(())
    };
    let replies = async {
        let mut buffer = vec![0; 16 << 10];
        while let size @ 1.. = from_server.read(&mut buffer).await? {
            state.lock().pulled += size;
            let rate = state.lock().bytes_per_second;
            if let Some(rate) = rate {
                sleep(Duration::from_secs(size as u64) / rate).await;
            }
            to_client.write_all(&buffer[..size]).await?;
        }
        Ok(())
    };
    tokio::select! {
        biased;
        () = closed.cancelled() => return Ok(()),
        () = silenced.cancelled() => {}
        ended = requests => return ended,
        ended = replies => return ended,
    }
    closed.cancelled().await;
    Ok(())
}
