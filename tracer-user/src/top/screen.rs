//! Owns the terminal while the view is shown, and gives it back as it was.

use std::time::Duration;

use anyhow::{Context, Result};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use ratatui::crossterm::{cursor, execute, terminal};
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::{View, draw};
use crate::console;
use crate::output::text::paint;

/// How soon the reader of keys notices that the screen has been closed.
const POLL: Duration = Duration::from_millis(100);

pub struct Screen {
    /// Its own drop would panic on a terminal that has hung up.
    terminal: std::mem::ManuallyDrop<DefaultTerminal>,
    events: UnboundedReceiver<Event>,
    has_colour: bool,
}

impl Screen {
    pub fn open() -> Result<Self> {
        let (sender, events) = mpsc::unbounded_channel();
        let terminal = ratatui::try_init()
            .inspect_err(|_| _ = ratatui::try_restore())
            .context("cannot use the terminal; for reports without one, use leakbpf --interval TIME")?;
        let screen =
            Self { terminal: std::mem::ManuallyDrop::new(terminal), events, has_colour: paint::is_wanted() };
        console::hold();
        std::thread::Builder::new().name("keys".into()).spawn(move || -> Result<()> {
            while !sender.is_closed() {
                if event::poll(POLL)? {
                    sender.send(event::read()?)?;
                }
            }
            Ok(())
        })?;
        Ok(screen)
    }

    /// Draws the view, and acts on the next key. It tells whether to go on, and can be cancelled at any time.
    pub async fn serve(&mut self, view: &mut View) -> bool {
        if self.terminal.draw(|frame| draw::all(frame, view, self.has_colour)).is_err() {
            return false;
        }
        match self.events.recv().await {
            Some(Event::Key(key)) => view.press(key),
            other => other.is_some(),
        }
    }

    /// Gives the terminal back for the length of `absence`, and tells whether it could be taken again.
    pub fn leave_during(&mut self, absence: impl FnOnce()) -> bool {
        restore();
        absence();
        // The new screen is blank, and the next drawing must know that.
        self.terminal.swap_buffers();
        terminal::enable_raw_mode()
            .and_then(|()| execute!(std::io::stdout(), terminal::EnterAlternateScreen))
            .is_ok()
    }
}

fn restore() {
    let _ = (ratatui::try_restore(), execute!(std::io::stdout(), cursor::Show));
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore();
        console::release();
    }
}
