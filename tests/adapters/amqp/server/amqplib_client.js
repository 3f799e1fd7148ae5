// Run by test_clients.py with the broker's URL and a name to use.
const assert = require("node:assert/strict");
const { once } = require("node:events");
const amqp = require("amqplib");

async function main(url, name) {
  const connection = await amqp.connect(url);
  const channel = await connection.createConfirmChannel();
  await channel.assertExchange(name, "topic");
  await channel.assertQueue(`${name}.dead`);
  await channel.assertQueue(name, { deadLetterExchange: "", deadLetterRoutingKey: `${name}.dead`, maxPriority: 3 });
  await channel.bindQueue(name, name, "a.#");

  const headers = { small: 1, negative: -300, large: 2 ** 40, half: 0.5, yes: true, none: null, list: [1, "x"] };
  Object.assign(headers, { bytes: Buffer.from([255, 0]), table: { text: "é" } });
  const large = Buffer.alloc(300_000, 7);
  const returned = once(channel, "return");
  for (let n = 0; n < 500; n++) {
    channel.publish(name, "a.b", n ? Buffer.from(`${n}`) : large, { persistent: true, headers });
  }
  channel.publish(name, "nobody", Buffer.from("back"), { mandatory: true });
  await channel.waitForConfirms();
  assert.equal((await returned)[0].fields.replyCode, 312);

  await channel.prefetch(50);
  const received = [];
  await new Promise((done) =>
    channel.consume(name, (message) => {
      if (message === null) return channel.emit("cancelled");
      received.push(message);
      if (received.length === 1) channel.nack(message, false, false);
      else channel.ack(message);
      if (received.length === 500) done();
    }),
  );
  assert.deepEqual(received[0].content, large);
  received.slice(1).forEach((message, n) => assert.equal(`${message.content}`, `${n + 1}`));
  assert.deepEqual(received[499].properties.headers, headers);

  const dead = await new Promise((done) => channel.consume(`${name}.dead`, done, { noAck: true }));
  assert.equal(dead.properties.headers["x-death"][0].reason, "rejected");
  assert.equal(dead.properties.headers.negative, -300);

  const cancelled = once(channel, "cancelled");
  await channel.deleteQueue(name);
  await cancelled;

  const doomed = await connection.createChannel();
  doomed.on("error", () => {});
  await assert.rejects(doomed.checkQueue(name), { code: 404 });
  await connection.close();
  console.log("passed");
}

main(...process.argv.slice(2)).catch((error) => {
  console.error(error);
  process.exit(1);
});
