//! Opens a replication connection. The driver cannot, so this speaks the wire protocol itself.

use std::{fmt::Display, io};

use bytes::{BufMut, Bytes, BytesMut};
use fallible_iterator::FallibleIterator;
use futures_util::StreamExt;
use postgres_protocol::{
    authentication::{
        md5_hash,
        sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256},
    },
    escape::{escape_identifier, escape_literal},
    message::{
        backend::{ErrorResponseBody, Message},
        frontend,
    },
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf},
    net::TcpStream,
    time::timeout,
};
use tokio_postgres::{
    config::{self, Host, SslMode},
    error::SqlState,
    tls::{MakeTlsConnect, TlsConnect},
};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use crate::{
    Error,
    model::format_lsn,
    postgres::{
        database::{Database, OPERATION_TIMEOUT, server_error},
        origin::ReplicationNames,
    },
};

const DEFAULT_PORT: u16 = 5432;
const READ_BUFFER_BYTES: usize = 256 << 10;
/// A message starts with a letter for its kind, and four bytes for its length.
const HEADER_BYTES: usize = 5;
/// The server writes values with these settings. They are those of the origin's queries.
///
/// The timeout frees the slot soon after its reader's machine has failed.
const SESSION_SETTINGS: [(&str, &str); 7] = [
    ("replication", "database"),
    ("client_encoding", "UTF8"),
    ("TimeZone", "UTC"),
    ("DateStyle", "ISO"),
    ("extra_float_digits", "1"),
    ("bytea_output", "hex"),
    ("wal_sender_timeout", "20s"),
];
/// The classes of error codes that say nothing about the slot: a failed connection, a lack of
/// resources, and an operator's intervention.
const TRANSIENT_ERROR_CLASSES: [&str; 3] = ["08", "53", "57"];

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// Why a replication connection has ended.
pub(super) struct Failure {
    pub(super) error: Error,
    /// True if the server could not send the log from the slot.
    pub(super) is_refusal: bool,
}

pub(super) struct Connection {
    pub(super) receiver: Receiver,
    pub(super) sender: Sender,
}

pub(super) struct Receiver(FramedRead<ReadHalf<Box<dyn Socket>>, LengthDelimitedCodec>);

pub(super) struct Sender(WriteHalf<Box<dyn Socket>>);

/// Connects and logs in.
pub(super) async fn connect(database: &Database) -> Result<Connection, Error> {
    let open = async {
        let (reader, writer) = tokio::io::split(open_socket(database).await?);
        // The length counts itself, but not the letter before it.
        let codec = LengthDelimitedCodec::builder()
            .length_field_offset(1)
            .length_adjustment(1)
            .num_skip(0)
            .max_frame_length(i32::MAX as usize)
            .new_codec();
        let receiver = Receiver(FramedRead::with_capacity(reader, codec, READ_BUFFER_BYTES));
        let mut connection = Connection { receiver, sender: Sender(writer) };
        connection.log_in(&database.config).await?;
        Ok::<_, Failure>(connection)
    };
    let result = timeout(OPERATION_TIMEOUT, open).await;
    let result = result.map_err(|_| database.unavailable("it does not answer"))?;
    result.map_err(|failure| failure.error.context("connecting for replication").context(database))
}

async fn open_socket(database: &Database) -> Result<Box<dyn Socket>, Failure> {
    let config = &database.config;
    let [Host::Tcp(host)] = config.get_hosts() else {
        return Err(Error::Setup("the URL must name one host, and no socket file".into()).into());
    };
    if config.get_channel_binding() == config::ChannelBinding::Require {
        let cause = "channel_binding=require is not supported. The certificate is verified anyway";
        return Err(Error::Setup(cause.into()).into());
    }
    let port = config.get_ports().first().copied().unwrap_or(DEFAULT_PORT);
    let mut socket = TcpStream::connect((host.as_str(), port)).await?;
    socket.set_nodelay(true)?;
    if config.get_ssl_mode() == SslMode::Disable {
        return Ok(Box::new(socket));
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    if socket.read_u8().await? != b'S' {
        return Err(Error::Setup("the server does not offer TLS".into()).into());
    }
    let mut tls = database.tls.clone();
    let connector = MakeTlsConnect::<TcpStream>::make_tls_connect(&mut tls, host);
    Ok(Box::new(connector.map_err(Failure::lost)?.connect(socket).await?))
}

impl Connection {
    async fn log_in(&mut self, config: &tokio_postgres::Config) -> Result<(), Failure> {
        let Some(user) = config.get_user() else {
            return Err(Error::Setup("the URL must name a user".into()).into());
        };
        let password = config.get_password().unwrap_or_default();
        let mut settings = vec![("user", user), ("database", config.get_dbname().unwrap_or(user))];
        settings.extend(config.get_application_name().map(|name| ("application_name", name)));
        settings.extend(config.get_options().map(|options| ("options", options)));
        settings.extend(SESSION_SETTINGS);

        let mut scram = ScramSha256::new(password, ChannelBinding::unsupported());
        let mut out = BytesMut::new();
        frontend::startup_message(settings, &mut out)?;
        loop {
            self.sender.send(&out.split()).await?;
            match Message::parse(&mut self.receiver.next_message().await?)? {
                Some(Message::AuthenticationCleartextPassword) => {
                    frontend::password_message(password, &mut out)?;
                }
                Some(Message::AuthenticationMd5Password(body)) => {
                    let hash = md5_hash(user.as_bytes(), password, body.salt());
                    frontend::password_message(hash.as_bytes(), &mut out)?;
                }
                Some(Message::AuthenticationSasl(_)) => {
                    frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), &mut out)?;
                }
                Some(Message::AuthenticationSaslContinue(body)) => {
                    scram.update(body.data())?;
                    frontend::sasl_response(scram.message(), &mut out)?;
                }
                Some(Message::AuthenticationSaslFinal(body)) => scram.finish(body.data())?,
                Some(Message::ReadyForQuery(_)) => return Ok(()),
                _ => {}
            }
        }
    }

    /// Asks for the transactions whose commits start at `lsn` or later.
    pub(super) async fn start(
        &mut self,
        names: &ReplicationNames,
        lsn: u64,
    ) -> Result<(), Failure> {
        // This command has no escape strings, so a name with a backslash is refused by the config.
        let command = format!(
            "START_REPLICATION SLOT {} LOGICAL {} (proto_version '1', publication_names {})",
            escape_identifier(&names.slot),
            format_lsn(lsn),
            escape_literal(&escape_identifier(&names.publication)),
        );
        let mut out = BytesMut::new();
        frontend::query(&command, &mut out)?;
        self.sender.send(&out).await?;
        // `W` says that both sides may now send data.
        while self.receiver.next_message().await?[0] != b'W' {}
        Ok(())
    }
}

impl Receiver {
    /// Returns the next piece of the replication's data. It is safe to cancel.
    pub(super) async fn next_data(&mut self) -> Result<Bytes, Failure> {
        loop {
            let message = self.next_message().await?.freeze();
            match message[0] {
                b'd' => return Ok(message.slice(HEADER_BYTES..)),
                b'c' | b'C' => return Err(Failure::lost("the server has ended the replication")),
                _ => {}
            }
        }
    }

    /// Returns the next message with its header, unless it is an error.
    async fn next_message(&mut self) -> Result<BytesMut, Failure> {
        let closed = || Failure::lost("the server has closed the connection");
        let mut message = self.0.next().await.ok_or_else(closed)??;
        if message.len() < HEADER_BYTES {
            return Err(Failure::lost("the server has sent a malformed message"));
        }
        if message[0] == b'E'
            && let Some(Message::ErrorResponse(body)) = Message::parse(&mut message)?
        {
            return Err(Failure::from_server(&body)?);
        }
        Ok(message)
    }
}

impl Sender {
    /// Lets the server forget the commits before `lsn`, and asks it for a sign of life.
    pub(super) async fn acknowledge(&mut self, lsn: u64) -> Result<(), Failure> {
        let mut status = vec![b'r'];
        // These are the positions that are received, stored and applied.
        for _ in 0..3 {
            status.put_u64(lsn);
        }
        // The server only shows the time of the reply, so that is left at zero.
        status.put_i64(0);
        let wants_reply = true;
        status.put_u8(wants_reply.into());
        let mut out = BytesMut::new();
        frontend::CopyData::new(&status[..])?.write(&mut out);
        Ok(self.send(&out).await?)
    }

    async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes).await?;
        self.0.flush().await
    }
}

impl Failure {
    pub(super) fn lost(cause: impl Display) -> Self {
        Error::Unavailable(cause.to_string()).into()
    }

    fn from_server(body: &ErrorResponseBody) -> io::Result<Self> {
        let field = |kind: u8| {
            let found = body.fields().find(|field| Ok(field.type_() == kind))?;
            let bytes = found.as_ref().map_or(&[][..], |field| field.value_bytes());
            io::Result::Ok(String::from_utf8_lossy(bytes).into_owned())
        };
        let code = SqlState::from_code(&field(b'C')?);
        let is_transient = code == SqlState::OBJECT_IN_USE
            || TRANSIENT_ERROR_CLASSES.iter().any(|class| code.code().starts_with(class));
        Ok(Self { error: server_error(&code, &field(b'M')?), is_refusal: !is_transient })
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, is_refusal: false }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::lost(error)
    }
}
