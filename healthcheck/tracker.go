package healthcheck

// Tracker turns a run of probes into a verdict on one instance. The zero value
// is an instance that has not yet been admitted.
type Tracker struct {
	admitted, proven bool
	// streak counts the probes in a row that disagree with the verdict.
	streak int
}

// Admitted reports whether the instance may be given traffic.
func (t *Tracker) Admitted() bool { return t.admitted }

// Undecided reports whether the last probe disagreed with the verdict, so that
// the next should follow at once.
func (t *Tracker) Undecided() bool { return t.streak > 0 }

// Observe counts one probe. An instance's first pass admits it, and after that
// it takes cfg.Fails in a row to eject it and cfg.Passes to readmit it.
func (t *Tracker) Observe(passed bool, cfg *Config) {
	if passed == t.admitted {
		t.streak = 0
		return
	}
	t.streak++
	if passed && (!t.proven || t.streak >= cfg.Passes) || !passed && t.streak >= cfg.Fails {
		*t = Tracker{admitted: passed, proven: true}
	}
}

// Eject takes the instance out on evidence that needs no second probe.
func (t *Tracker) Eject() { t.admitted, t.streak = false, 0 }
