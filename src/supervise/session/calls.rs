//! Shows the driver and the recorder a thread that is entering a system call which is a site.

use super::Session;
use crate::arch::Registers;
use crate::scenario::Layer;
use crate::space::Owners;
use crate::supervise::calls::{Message, SystemCall};
use crate::supervise::observer::Reaction;
use crate::tracee::Stopped;

impl Session<'_> {
    fn read_call(&mut self, thread: &Stopped, registers: &Registers) -> Option<SystemCall> {
        let (tid, driver) = (thread.tid(), self.observers.driver.as_ref()?);
        let memory = &self.family.space(tid).memory;
        if self.setting.job.schedule.layer() == Layer::Python {
            let text = memory.text(registers.python_message()?)?;
            return Message::parse(&text).map(SystemCall::Python);
        }
        let request = registers.file_request(|address| memory.word(address))?;
        // Finding the file takes longer than the stop.
        (self.observers.recorder.is_some() || driver.watches(request.call)).then_some(())?;
        self.setting.folders.resolve(tid, memory, request)
    }

    /// Says whether the thread is to be parked. It then comes here again when it has its turn.
    pub(super) fn on_call(&mut self, thread: &Stopped, registers: Registers) -> bool {
        if self.setting.job.schedule.layer() == Layer::Native || !registers.is_native() {
            return false;
        }
        let call = self.read_call(thread, &registers);
        let hit = self.hit(thread.tid(), registers, Owners::default());
        let reaction = match (&call, &mut self.observers.driver) {
            (Some(call), Some(driver)) if call.can_be_held() => {
                driver.on_call(&mut self.family, &hit, call)
            }
            _ => Reaction::Pass,
        };
        self.pass_notices_on();
        let recorder = self.observers.recorder.as_mut();
        let is_new = recorder
            .is_some_and(|recorder| recorder.on_call(&mut self.family, &hit, call, reaction));
        if is_new || !matches!(reaction, Reaction::Pass | Reaction::Park) {
            self.note_news();
        }
        reaction.parks()
    }
}
