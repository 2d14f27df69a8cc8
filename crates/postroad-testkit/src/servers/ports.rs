//! Loopback ports that stay ours while their server is down.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};

#[derive(Debug)]
pub(super) struct Port {
    pub(super) number: u16,
    /// The UDP port of the same number is a lock among test processes that no crash can strand.
    _lock: UdpSocket,
}

impl Port {
    pub(super) fn reserve() -> Self {
        (0..1000)
            .find_map(|_| {
                // Below the range from which the kernel serves outgoing connections and `bind(0)`.
                let number = fastrand::u16(10_000..32_768);
                let lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
                TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
                Some(Self { number, _lock: lock })
            })
            .expect("no loopback port is free")
    }
}

/// `url` with its host and port replaced by this loopback port.
pub(super) fn redirect(url: &str, port: u16) -> String {
    let authority = url.find("://").expect("a URL starts with its scheme") + "://".len();
    let end = url[authority..].find(['/', '?']).map_or(url.len(), |at| authority + at);
    let host = url[..end].rfind('@').map_or(authority, |at| at + 1);
    format!("{}127.0.0.1:{port}{}", &url[..host], &url[end..])
}

/// A port that no other test takes for as long as this process lives.
pub fn lasting_port() -> u16 {
    Box::leak(Box::new(Port::reserve())).number
}
