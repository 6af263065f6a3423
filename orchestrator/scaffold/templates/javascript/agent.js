// A voice agent for Duplex Arena. Put your own system in `generateReply`.

import { readFileSync } from "node:fs";
import { WebSocketServer } from "ws";

// This is the rate of the agent's audio. The user's audio is 16 kHz. Both are mono 16-bit PCM.
const SAMPLE_RATE_HZ = 24000;
const BYTES_PER_S = 2 * SAMPLE_RATE_HZ;
const FRAME_S = 0.02;

// A frame whose RMS level is above this value counts as speech.
const MIN_SPEECH_LEVEL = 300;
// The agent answers after this much silence. A lower value is faster, but interrupts hesitations.
const WAIT_S = 1.0;
// The agent stops after this much overlapping speech. A lower value also stops at a backchannel.
const YIELD_S = 0.8;

const WAV_HEADER_BYTES = 44;
const ANSWER_PCM = readFileSync(new URL("answer.wav", import.meta.url)).subarray(WAV_HEADER_BYTES);

/** Yield the reply as chunks of text and of PCM audio. */
async function* generateReply(userPcm, userText, wantsAudio) {
  yield "This is a recorded answer.";
  for (let start = 0; wantsAudio && start < ANSWER_PCM.length; start += BYTES_PER_S) {
    yield ANSWER_PCM.subarray(start, start + BYTES_PER_S);
  }
}

function computeRmsLevel(frame) {
  let sumOfSquares = 0;
  for (let offset = 0; offset < frame.length; offset += 2) {
    sumOfSquares += frame.readInt16LE(offset) ** 2;
  }
  return Math.sqrt(sumOfSquares / (frame.length / 2));
}

/** Serve one session, in duplex mode or in turns mode. */
function handleSession(socket) {
  const sendEvent = (type, fields) => socket.send(JSON.stringify({ type, ...fields }));
  let mode, turnStart, activeReplyId;
  let utteranceFrames = [];
  let [nowS, speechStartS, speechEndS, playbackEndS] = [0, 0, 0, 0];

  /** Send the reply to `utteranceFrames`. Changing `activeReplyId` cancels it. */
  async function sendReply(userText, wantsAudio) {
    const userPcm = Buffer.concat(utteranceFrames.splice(0));
    const replyId = (activeReplyId = Symbol());
    for await (const chunk of generateReply(userPcm, userText, wantsAudio)) {
      if (activeReplyId !== replyId) return;
      if (typeof chunk === "string") {
        sendEvent("text", { text: chunk });
      } else {
        playbackEndS = Math.max(playbackEndS, nowS) + chunk.length / BYTES_PER_S;
        socket.send(chunk);
      }
    }
    if (activeReplyId === replyId) activeReplyId = null;
  }

  /** Decide when to speak and when to stop, while the user's audio arrives continuously. */
  function handleDuplexFrame(frame) {
    nowS += FRAME_S;
    if (computeRmsLevel(frame) > MIN_SPEECH_LEVEL) {
      if (!utteranceFrames.length) speechStartS = nowS;
      speechEndS = nowS;
    } else if (!utteranceFrames.length) {
      return;
    }
    utteranceFrames.push(frame);
    if (!activeReplyId && nowS >= playbackEndS) {
      if (nowS - speechEndS >= WAIT_S) sendReply(undefined, true);
    } else if (speechEndS - speechStartS >= YIELD_S) {
      [activeReplyId, playbackEndS] = [null, nowS];
      sendEvent("audio.clear");
    } else if (nowS - speechEndS >= WAIT_S) {
      utteranceFrames = []; // The utterance was too short for an interruption.
    }
  }

  socket.on("message", async (data, isAudio) => {
    if (isAudio) return mode === "turns" ? utteranceFrames.push(data) : handleDuplexFrame(data);
    const event = JSON.parse(data);
    if (event.type === "session.start") {
      mode = event.mode;
      sendEvent("session.ready", { sample_rate: SAMPLE_RATE_HZ });
    } else if (event.type === "turn.start") {
      turnStart = event;
    } else if (event.type === "turn.end") {
      await sendReply(turnStart.text, turnStart.want.includes("audio"));
      sendEvent("response.end");
    }
  });
  socket.on("close", () => (activeReplyId = null));
  socket.on("error", console.error);
}

const { ARENA_HOST: host = "127.0.0.1", ARENA_PORT: port = 8000 } = process.env;
new WebSocketServer({ host, port })
  .on("connection", handleSession)
  .on("listening", () => console.log(`Listening on ws://${host}:${port}`));
