// nats.js against the server in the first argument, with the stream named in the second.
import assert from "node:assert/strict";
import { jetstream, jetstreamManager } from "@nats-io/jetstream";
import { connect, createInbox, nanos } from "@nats-io/transport-node";

const [servers, name] = process.argv.slice(2);
const timeout = 30_000;
const nc = await connect({ servers, timeout });
const manager = await jetstreamManager(nc, { timeout });
const js = jetstream(nc, { timeout });

const range = (first, last, step = 1) => Array.from({ length: (last - first) / step + 1 }, (_, n) => first + n * step);
const fails = (work, code) => assert.rejects(work, (error) => error.code === code);

async function take(messages, count, each = () => {}) {
  const sequences = [];
  for await (const message of messages) {
    await each(message);
    if (sequences.push(message.seq) === count) break;
  }
  return sequences;
}

// Streams
await manager.streams.add({ name, subjects: [`${name}.*`] });
assert.equal((await manager.streams.update(name, { max_msgs: 1000 })).config.max_msgs, 1000);
assert.equal(await manager.streams.find(`${name}.a`), name);
assert.ok((await manager.streams.names().next()).includes(name));
assert.equal((await manager.streams.list(`${name}.a`).next())[0].config.name, name);
assert.ok((await manager.getAccountInfo()).streams >= 1);
await fails(manager.streams.info(`${name}x`), 10059);

// Publishing
const acks = await Promise.all(
  range(1, 300).map((n) => js.publish(`${name}.${n % 2 ? "odd" : "even"}`, `${n}`.padEnd(10_000), { msgID: `${n}` })),
);
assert.deepEqual(acks.map((ack) => ack.seq), range(1, 300));
const repeat = await js.publish(`${name}.odd`, "", { msgID: "7" });
assert.deepEqual([repeat.seq, repeat.duplicate], [7, true]);
await fails(js.publish(`${name}.odd`, "", { expect: { lastSequence: 1 } }), 10071);
const expect = { streamName: name, lastSequence: 300, lastMsgID: "300", lastSubjectSequence: 0 };
assert.equal((await js.publish(`${name}.last`, "end", { expect })).seq, 301);
assert.equal((await manager.streams.getMessage(name, { last_by_subj: `${name}.last` })).string(), "end");
assert.ok(await manager.streams.deleteMessage(name, 301));
assert.equal(await manager.streams.getMessage(name, { seq: 301 }), null);
const { subjects } = (await manager.streams.info(name, { subjects_filter: ">" })).state;
assert.deepEqual(subjects, { [`${name}.even`]: 150, [`${name}.odd`]: 150 });

// Pulling
await manager.consumers.add(name, { durable_name: "d", ack_policy: "explicit", filter_subject: `${name}.even` });
assert.equal((await manager.consumers.update(name, "d", { ack_wait: nanos(600_000) })).config.ack_wait, nanos(600_000));
const durable = await js.consumers.get(name, "d");
const first = await durable.next();
assert.deepEqual([first.seq, first.info.pending, first.redelivered], [2, 149, false]);
first.working();
first.nak(50);
const fetched = await take(await durable.fetch({ max_messages: 150 }), 150, (m) => (m.seq === 4 ? m.term() : m.ack()));
assert.deepEqual(fetched.sort((a, b) => a - b), range(2, 300, 2));
await js.publish(`${name}.even`, "more");
assert.ok(await (await durable.next()).ackAck({ timeout }));
assert.equal(await durable.next({ expires: 1000 }), null);
assert.equal((await durable.info()).num_ack_pending, 0);

for (const limit of [{ max_messages: 20 }, { max_bytes: 100_000 }]) {
  const made = await manager.consumers.add(name, { ack_policy: "all", inactive_threshold: nanos(600_000) });
  const consumer = await js.consumers.get(name, made.name);
  assert.deepEqual(await take(await consumer.consume(limit), 300, (m) => m.ack()), range(1, 300));
  assert.ok(await consumer.delete());
}
assert.deepEqual((await manager.consumers.list(name).next()).map((info) => info.name), ["d"]);

// Ordered and pushed
const ordered = await js.consumers.get(name, { filter_subjects: `${name}.odd`, opt_start_seq: 100 });
assert.deepEqual(await take(await ordered.consume(), 100), range(101, 299, 2));
const orderedPush = await js.consumers.getPushConsumer(name, { deliver_policy: "all" });
assert.deepEqual(await take(await orderedPush.consume(), 300), range(1, 300));
const pushed = { durable_name: "p", ack_policy: "explicit", deliver_subject: createInbox(), deliver_group: "g" };
await manager.consumers.add(name, { ...pushed, max_ack_pending: 10 });
const push = await js.consumers.getPushConsumer(name, "p");
assert.deepEqual(await take(await push.consume(), 300, (m) => m.ack()), range(1, 300));

assert.equal((await manager.streams.purge(name, { filter: `${name}.odd` })).purged, 150);
assert.ok(await manager.streams.delete(name));
await nc.close();
console.log("passed");
process.exit(0);
