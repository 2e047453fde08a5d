//! Takes the terminal, and gives it back as it was, however the program ends.

use std::io::{self, BufWriter, Stdout, stdout};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::cursor::Show;
use ratatui::crossterm::event::{self, Event};
use ratatui::crossterm::execute;
use ratatui::crossterm::terminal::{self, EnterAlternateScreen, LeaveAlternateScreen};
use sgxprof_os::terminal::wants_colour;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;

use super::draw::draw;
use super::view::{Response, View};

/// How soon the thread that reads keys notices that they are the shell's again.
const KEY_PATIENCE: Duration = Duration::from_millis(50);

static IS_TAKEN: AtomicBool = AtomicBool::new(false);

pub struct Screen {
    /// Its own clean-up panics once the terminal has hung up, and [`give_back`] does the same work.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stdout>>>>,
    events: mpsc::Receiver<io::Result<Event>>,
    continued: Signal,
    has_colour: bool,
}

impl Screen {
    pub fn take() -> Result<Self> {
        // A suspended profiler would leave its probes on every enclave. In raw mode Ctrl-Z is just a
        // key, and a handler, which stays for good, takes care of the signal.
        drop(signal(SignalKind::from_raw(libc::SIGTSTP))?);
        let continued = signal(SignalKind::from_raw(libc::SIGCONT))?;
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            give_back();
            report(panic);
        }));
        let terminal = Terminal::new(CrosstermBackend::new(BufWriter::new(stdout())))?;
        let (sender, events) = mpsc::channel(64);
        let terminal = ManuallyDrop::new(terminal);
        let mut screen = Self { terminal, events, continued, has_colour: wants_colour() };
        screen.repaint().context("cannot take the terminal; -b prints plain text")?;
        // crossterm's reads can block within an escape sequence, and spin after a hang-up.
        thread::Builder::new().name("sgxprof-keys".into()).spawn(move || read_events(&sender))?;
        Ok(screen)
    }

    /// Sets the modes, which a shell changes if we are stopped, and makes the next drawing a whole one.
    fn repaint(&mut self) -> io::Result<()> {
        IS_TAKEN.store(true, Ordering::Relaxed);
        terminal::disable_raw_mode()?;
        terminal::enable_raw_mode()?;
        execute!(stdout(), EnterAlternateScreen)?;
        let size = self.terminal.size()?;
        self.terminal.resize(size.into())
    }

    pub fn draw(&mut self, view: &mut View) -> Result<()> {
        ensure!(IS_TAKEN.load(Ordering::Relaxed), "a thread has crashed");
        let drawn = self.terminal.draw(|frame| draw(frame, view, self.has_colour));
        drawn.map(drop).context("cannot write to the terminal")
    }

    /// Waits for a key or another reason to draw. Returns false if the user has had enough.
    pub async fn attend(&mut self, view: &mut View) -> Result<bool> {
        let response = tokio::select! {
            _ = self.continued.recv() => Response::Repaint,
            event = self.events.recv() => match event.transpose().context("cannot read keys")? {
                Some(Event::Key(key)) => view.press(key),
                Some(_) => Response::Draw,
                None => Response::Quit,
            },
        };
        if response == Response::Repaint {
            self.repaint()?;
        }
        Ok(response != Response::Quit)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        give_back();
    }
}

fn give_back() {
    if IS_TAKEN.swap(false, Ordering::Relaxed) {
        // These fail only on a terminal that is gone.
        let _ = execute!(stdout(), LeaveAlternateScreen, Show);
        let _ = terminal::disable_raw_mode();
    }
}

fn read_events(sender: &mpsc::Sender<io::Result<Event>>) {
    while !sender.is_closed() {
        let event = event::poll(KEY_PATIENCE).and_then(|has| has.then(event::read).transpose());
        if let Some(event) = event.transpose() {
            // The loop's condition sees a failure.
            let _ = sender.blocking_send(event);
        }
    }
}
