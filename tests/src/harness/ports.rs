//! Hands out ports for servers that must know their port before they start.

use std::{
    net::{Ipv4Addr, UdpSocket},
    ops::Range,
};

use parking_lot::Mutex;
use tokio::net::TcpSocket;

/// All blocks lie below 32768, where the ports that Linux gives to outgoing connections begin.
const FIRST_PORT: u16 = 10_000;
const BLOCK_COUNT: u16 = 200;
const PORTS_PER_BLOCK: u16 = 100;

/// The blocks of ports that this process has reserved.
struct Reservations {
    /// A UDP socket on the first port of each block. It stops other test processes from reserving
    /// the block, and it leaves the TCP port free.
    locks: Vec<UdpSocket>,
    /// The ports of the newest block that are not handed out yet.
    unused: Range<u16>,
}

impl Reservations {
    /// Reserves a random block, unless it is reserved already.
    fn try_reserve_block(&mut self) {
        let first = FIRST_PORT + fastrand::u16(..BLOCK_COUNT) * PORTS_PER_BLOCK;
        if let Ok(lock) = UdpSocket::bind((Ipv4Addr::LOCALHOST, first)) {
            self.locks.push(lock);
            self.unused = first..first + PORTS_PER_BLOCK;
        }
    }
}

/// Returns a free port, which stays free while a server on it starts or restarts.
///
/// No other test gets the same port, whether it runs in this process or in another.
pub fn free_port() -> u16 {
    static RESERVATIONS: Mutex<Reservations> =
        Mutex::new(Reservations { locks: Vec::new(), unused: 0..0 });

    let mut reservations = RESERVATIONS.lock();
    loop {
        match reservations.unused.next() {
            Some(port) if can_bind(port) => return port,
            Some(_) => {}
            None => reservations.try_reserve_block(),
        }
    }
}

/// Returns true if a server could bind `port`.
///
/// The socket does not listen. A child process that another thread is starting has a copy of the
/// socket for a moment, and a copy that listens would keep the server from binding the port.
fn can_bind(port: u16) -> bool {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind((Ipv4Addr::LOCALHOST, port).into()).is_ok()
}
