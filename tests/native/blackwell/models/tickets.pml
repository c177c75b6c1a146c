/* How items reach the roles of csrc/attention/sm100/kernel.cuh: launch control, the item ring, `wants_item` and Q.
   The hardware answers each request, at any time, with an item, a block past the end or a refusal. The CTA's own block
   may be past the end too, and there is no limit to the number of items. */
#include "barrier.pml"

#define SLOTS 4

mtype = { FREE, LOADING, FULL, ITEM, PAST_END, REFUSED, LOAD_CACHE, MULTIPLY, OTHER }

Barrier item_full[SLOTS], item_empty[SLOTS], wants_item, answered, q_full, q_empty;
mtype items[SLOTS], answer = ITEM, q = FREE;
byte readers[SLOTS];
bool asked, refused;

inline cancel() {
  do
  :: assert(!refused);
     arrive_expecting(answered, 1);
     asked = true;
     wait(answered, answers);
     assert(!asked);
     answers = !answers;
     if :: answer != PAST_END -> break :: else fi
  od
}

proctype Schedule() {
  byte at;
  bit lap, answers;
  atomic {
    if :: skip :: cancel() fi;
    do
    :: wait_empty(item_empty, at, SLOTS);
       change(readers[slot(at, SLOTS)], 0, 3);
       items[slot(at, SLOTS)] = answer;
       arrive(item_full[slot(at, SLOTS)]);
       advance(at, SLOTS);
       if :: answer == REFUSED -> break :: else fi;
       wait(q_empty, !lap); arrive_expecting(q_full, 1); change(q, FREE, LOADING);
       wait(wants_item, lap); lap = !lap;
       cancel()
    od
  }
}

proctype Reader(mtype role) {
  byte at;
  bit lap;
  atomic {
    do
    :: wait_full(item_full, at, SLOTS);
       assert(readers[slot(at, SLOTS)] > 0);
       if :: items[slot(at, SLOTS)] == REFUSED -> break :: else fi;
       if
       :: role == LOAD_CACHE -> arrive(wants_item)
       :: role == MULTIPLY -> wait(q_full, lap); lap = !lap; change(q, FULL, FREE); arrive(q_empty)
       :: else
       fi;
       pause; readers[slot(at, SLOTS)]--; arrive(item_empty[slot(at, SLOTS)]);
       advance(at, SLOTS)
    od
  }
}

proctype Hardware() {
end:
  do
  :: atomic { q == LOADING -> q = FULL; complete_bytes(q_full) }
  :: atomic {
       asked -> asked = false;
       if :: answer = ITEM :: answer = PAST_END :: answer = REFUSED; refused = true fi;
       complete_bytes(answered)
     }
  od
}

init {
  byte at;
  atomic {
    for (at : 0 .. SLOTS - 1) { expect(item_empty[at], 3) }
    run Schedule(); run Reader(LOAD_CACHE); run Reader(MULTIPLY); run Reader(OTHER); run Hardware()
  }
}
