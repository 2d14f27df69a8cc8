//! The way from one process to PostgreSQL, which can be broken. It reads nothing, so TLS passes through it.

use std::io;
use std::path::PathBuf;

use postroad_core::Entropy;
use postroad_stores::StoreOptions;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::Result;

/// While answers are being lost, one in so many is.
const LOSS: u64 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Sound,
    /// Its connections are closed, and new ones too.
    Cut,
    /// What is sent is held, and arrives late, even if its sender has given up.
    Stalled,
    /// Requests are carried out, and now and then a connection closes in place of the answer.
    LosingAnswers,
}

#[derive(Clone)]
#[cfg_attr(not(feature = "postgres"), expect(dead_code))]
enum Server {
    Tcp(String, u16),
    Socket(PathBuf),
}

pub(super) struct Proxy {
    pub port: u16,
    pub state: watch::Sender<State>,
    _accepting: JoinSet<()>,
}

/// Where a store's server is, and how much of TLS can be had through a proxy: all but the check of its name.
#[cfg(feature = "postgres")]
fn server(store: &StoreOptions) -> Result<Option<(Server, &'static str)>> {
    use sqlx::postgres::{PgConnectOptions, PgSslMode};
    if store.kind()? != postroad_core::store::StoreKind::Postgres {
        return Ok(None);
    }
    let (base, parameters) = store.parts();
    let mut url = url::Url::parse(base)?;
    let is_address =
        |(key, _): &&(String, String)| ["host", "hostaddr", "port", "sslmode", "ssl-mode"].contains(&&**key);
    url.query_pairs_mut().extend_pairs(parameters.iter().filter(is_address));
    let options: PgConnectOptions = url.as_str().parse()?;
    let (host, port) = (options.get_host(), options.get_port());
    let server = match options.get_socket().cloned().or_else(|| host.starts_with('/').then(|| host.into())) {
        Some(folder) => Server::Socket(folder.join(format!(".s.PGSQL.{port}"))),
        None => Server::Tcp(host.trim_matches(['[', ']']).into(), port),
    };
    let sslmode = match options.get_ssl_mode() {
        PgSslMode::Disable | PgSslMode::Allow => "disable",
        PgSslMode::Prefer => "prefer",
        PgSslMode::Require => "require",
        PgSslMode::VerifyCa | PgSslMode::VerifyFull => "verify-ca",
    };
    Ok(Some((server, sslmode)))
}

#[cfg(not(feature = "postgres"))]
fn server(_: &StoreOptions) -> Result<Option<(Server, &'static str)>> {
    Ok(None)
}

/// The same store through the proxy on this port, unless it has no server.
#[cfg_attr(not(feature = "postgres"), expect(unused_variables))]
pub(super) fn through(store: &StoreOptions, port: u16) -> Result<StoreOptions> {
    #[cfg(feature = "postgres")]
    if let Some((_, sslmode)) = server(store)? {
        return crate::commands::scratch::through(store, port, sslmode);
    }
    Ok(store.clone())
}

impl Proxy {
    /// `None` if the store has no server.
    pub async fn start(store: &StoreOptions) -> Result<Option<Self>> {
        let Some((server, _)) = server(store)? else { return Ok(None) };
        let (listener, (state, watched)) =
            (TcpListener::bind("127.0.0.1:0").await?, watch::channel(State::Sound));
        let (port, mut accepting) = (listener.local_addr()?.port(), JoinSet::new());
        accepting.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                match listener.accept().await {
                    Ok((client, _)) => _ = connections.spawn(serve(client, server.clone(), watched.clone())),
                    Err(_) => tokio::time::sleep(super::GLANCE).await,
                }
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(Some(Self { port, state, _accepting: accepting }))
    }
}

async fn serve(client: TcpStream, server: Server, state: watch::Receiver<State>) -> io::Result<()> {
    client.set_nodelay(true)?;
    let mut cut = state.clone();
    let carried = async {
        match server {
            Server::Socket(path) => carry(client, UnixStream::connect(path).await?, state).await,
            Server::Tcp(host, port) => {
                let server = TcpStream::connect((host, port)).await?;
                server.set_nodelay(true)?;
                carry(client, server, state).await
            }
        }
    };
    tokio::select! {
        biased;
        _ = cut.wait_for(|state| *state == State::Cut) => Ok(()),
        ended = carried => ended,
    }
}

async fn carry(
    mut client: TcpStream,
    server: impl AsyncRead + AsyncWrite,
    state: watch::Receiver<State>,
) -> io::Result<()> {
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), tokio::io::split(server));
    tokio::select! {
        ended = pass(from_client, to_server, state.clone(), false) => ended,
        ended = pass(from_server, to_client, state, true) => ended,
    }
}

async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut state: watch::Receiver<State>,
    are_answers: bool,
) -> io::Result<()> {
    let mut bytes = vec![0; 16 << 10];
    loop {
        let length = from.read(&mut bytes).await?;
        let now = state.wait_for(|state| *state != State::Stalled).await.map_or(State::Cut, |state| *state);
        if length == 0
            || are_answers && now == State::LosingAnswers && Entropy::default().bits().is_multiple_of(LOSS)
        {
            return Ok(());
        }
        to.write_all(&bytes[..length]).await?;
    }
}
