//! A file of messages, one on each line. Blank lines and `/* comments */` between them are skipped.

use std::{
    fs::File,
    io::{
        BufRead, BufReader, Read, {self},
    },
    path::{Path, PathBuf},
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use tokio::task::spawn_blocking;

use super::{BATCH_BYTES, BATCH_EVENTS, Batch, Event, Outlet, messages};
use crate::{Error, config::Dialect, error::Result};

pub(super) fn open(path: &Path) -> Result<impl BufRead + use<>> {
    let file =
        File::open(path).map_err(|error| Error::Setup(error.to_string()).about(path.display()))?;
    Ok(BufReader::new(
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file),
    ))
}

pub(super) async fn read(path: PathBuf, dialect: Dialect, outlet: Outlet) -> Result<()> {
    let replay = move || {
        let failed = |error: io::Error| Error::Setup(error.to_string()).about(path.display());
        replay(open(&path)?, &dialect, &outlet).map_err(failed)
    };
    spawn_blocking(replay)
        .await
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic.into_panic()))
}

fn replay(mut file: impl BufRead, dialect: &Dialect, outlet: &Outlet) -> io::Result<()> {
    let (mut batch, mut bytes, mut line, mut comment) = (Batch::default(), 0, Vec::new(), None);
    for number in 1.. {
        line.clear();
        let length =
            file.by_ref().take(messages::LONGEST as u64 + 1).read_until(b'\n', &mut line)?;
        if length > messages::LONGEST {
            return Err(io::Error::other(format!(
                "line {number} is longer than the limit of 64 MiB"
            )));
        }
        let (text, known) = (line.trim_ascii(), batch.events.len());
        if comment.is_some() || text.starts_with(b"/*") {
            comment = comment.or(Some(number)).filter(|_| !text.ends_with(b"*/"));
        } else {
            messages::read(text, dialect, &mut batch);
        }
        if let Some(Event::Malformed { cause, .. }) = batch.events.get_mut(known) {
            *cause = format!("line {number}: {cause}");
        }
        bytes += length;
        if length == 0 || batch.events.len() >= 16 * BATCH_EVENTS || bytes >= BATCH_BYTES {
            bytes = 0;
            // Old changes are no lag.
            let sent =
                outlet.batches.blocking_send(Batch { time: None, ..std::mem::take(&mut batch) });
            if length == 0 || sent.is_err() {
                break;
            }
        }
    }
    comment.map_or(Ok(()), |line| {
        Err(io::Error::other(format!("the comment at line {line} is never closed")))
    })
}
