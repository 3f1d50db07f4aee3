use std::{collections::VecDeque, time::Duration};

use futures_util::{FutureExt, Stream, StreamExt};
use tokio::time::sleep;

use super::{BATCH_BYTES, BATCH_EVENTS, Batch, Event, Outlet, messages};
use crate::{Error, config::Dialect, error::Result};

/// A broker's message: its body, and what acknowledges it.
pub(super) type Message<T> = (Vec<u8>, T);

/// Numbers messages, through any number of connections.
#[derive(Debug, Default)]
pub(super) struct Receipts {
    last: u64,
}

impl Receipts {
    /// Passes one connection's messages on, and has `acknowledge` called for them in order.
    pub(super) async fn relay<T, F: Future<Output = Result<()>>>(
        &mut self,
        mut messages: impl Stream<Item = Result<Message<T>>> + Unpin,
        acknowledge: impl Fn(Vec<T>) -> F,
        prefetch: u16,
        dialect: &Dialect,
        outlet: &Outlet,
    ) -> Result<std::convert::Infallible> {
        let (mut unsettled, mut settled) = (VecDeque::<(u64, T)>::new(), outlet.settled.clone());
        let mut ready: Option<Batch> = None;
        loop {
            let has_room = unsettled.len() < prefetch.into();
            tokio::select! {
                Ok(()) = settled.changed() => {
                    let upto = *settled.borrow_and_update();
                    let count = unsettled.partition_point(|(receipt, _)| *receipt <= upto);
                    acknowledge(unsettled.drain(..count).map(|(_, tag)| tag).collect()).await?;
                }
                Ok(permit) = outlet.batches.reserve(), if ready.is_some() => {
                    permit.send(ready.take().unwrap_or_default());
                }
                first = messages.next(), if has_room && ready.is_none() => {
                    let (mut batch, mut bytes, mut next) = (Batch::default(), 0, Some(first));
                    self.last += 1;
                    while let Some(message) = next.take() {
                        let (body, tag) = message.ok_or(Error::Unavailable("the broker ended the subscription".into()))??;
                        messages::read(&body, dialect, &mut batch);
                        unsettled.push_back((self.last, tag));
                        bytes += body.len();
                        if batch.events.len() < BATCH_EVENTS && bytes < BATCH_BYTES {
                            next = messages.next().now_or_never();
                        }
                    }
                    ready = Some(Batch { receipt: self.last, ..batch });
                }
                () = sleep(Duration::from_secs(1)), if !has_room && ready.is_none() => {
                    ready = Some(Batch { events: vec![Event::Crowded], receipt: self.last, ..Batch::default() });
                }
            }
        }
    }
}
