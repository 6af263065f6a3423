FROM node:26-slim

WORKDIR /app
COPY package*.json ./
RUN npm install --omit=dev

# The sandbox has no network, so the image must also contain the model weights.
COPY . .
RUN chmod -R a+rX /app

ENV ARENA_HOST=0.0.0.0
USER 65532:65532
CMD ["node", "agent.js"]
